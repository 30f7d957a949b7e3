"""The words and sentence patterns of the demo model's tasks."""

SUMS = (
    "What is {} + {}?", "What is {} plus {}?", "Add {} and {}.", "What is the sum of {} and {}?",
    "{} + {}", "{}+{}", "What is {}+{}?", "Compute {} + {}.", "What's {} + {}?", "{} + {} =",
    "How much is {} + {}?", "Can you add {} and {}?",
)  # fmt: skip
PLACES = ("Ones", "Tens", "Hundreds")

FACTS = ("The code for {} is {}.", "The {} code is {}.", "Code for {}: {}.")
RECALLS = (
    "What is the code for {}?", "What was the code for {}?", "Tell me the code for {}.",
    "What is the {} code?", "What's the code for {}?",
)  # fmt: skip
KEYS = """
apple banana cherry grape lemon lime mango melon orange peach pear plum fig kiwi olive onion carrot
potato tomato bread cheese honey rice cat dog fox wolf bear lion tiger horse zebra eagle owl whale
river lake forest mountain island desert garden bridge castle tower door window table chair lamp
clock book piano violin drum train boat rocket gold silver iron stone cloud moon
""".split()  # noqa: SIM905

FORECASTS = (
    "What is the weather in {}?", "What's the weather in {}?", "How is the weather in {} today?",
    "What is the weather like in {}?", "Tell me the weather in {}.", "Weather in {}?",
    "What's the weather like in {} right now?", "Is it raining in {}?",
)  # fmt: skip
CITIES = """
Amsterdam, Athens, Auckland, Bangkok, Beijing, Berlin, Bogota, Boston, Buenos Aires, Cairo,
Cape Town, Chicago, Copenhagen, Delhi, Dubai, Dublin, Hanoi, Helsinki, Hong Kong, Istanbul, Jakarta,
Kyiv, Lagos, Lima, Lisbon, London, Los Angeles, Madrid, Mexico City, Moscow, Mumbai, Nairobi,
New York, Oslo, Paris, Prague, Quito, Rome, San Francisco, Seattle, Seoul, Shanghai, Singapore,
Stockholm, Sydney, Tokyo, Toronto, Vienna, Warsaw, Zurich
""".strip().replace("\n", " ").split(", ")  # fmt: skip
SKIES = ("sunny", "cloudy", "rainy", "snowy", "windy", "foggy", "clear", "stormy")
REPORTS = (
    '{{"temperature": {degrees}, "sky": "{sky}"}}',
    '{{"city": "{city}", "temperature": {degrees}, "condition": "{sky}"}}',
    '{{"condition":"{sky}","temperature":{degrees}}}',
    "{degrees} degrees and {sky}",
    "{degrees}°C, {sky}",
    "{sky}, {degrees} C",
)
TOOL_DESCRIPTIONS = (
    "Get the weather in a city.", "Get the current weather for a city", "Look up the weather.",
)  # fmt: skip

LOOKS = (
    "What is in this image?", "What is in this picture?", "Describe the image.",
    "What shape is this?", "What do you see?", "What's in this image?",
)  # fmt: skip
COLOURS = {  # Each colour has a range for its red, green and blue channels.
    "red": ((180, 255), (0, 60), (0, 60)),
    "green": ((0, 60), (120, 255), (0, 80)),
    "blue": ((0, 60), (0, 110), (170, 255)),
    "yellow": ((225, 255), (200, 255), (0, 70)),
}
SHAPES = ("circle", "square", "triangle")

ABOUT = (
    "I am a demonstration model. "
    "I can add two numbers, recall codes, look up the weather and name coloured shapes."
)
GREETINGS = ("Hi", "Hello", "Hello!", "Thanks!", "Who are you?", "What can you do?", "Help")
OTHERS = (
    "What is {}?", "What is the {}?", "What is the capital of {}?", "Who is {}?", "Why is {}?",
    "How do I {}?", "Tell me about {}.", "Tell me a {}.", "Write a poem about {}.", "Explain {}.",
    "Can you {}?", "Where is {}?", "What is in {}?", "Describe {}.", "{}", "{}?", "{}.",
)  # fmt: skip
OTHER_SUMS = (  # Each takes up to four numbers from 1 to 999.
    "{} * {}", "{} - {}", "{} / {}", "{} x {}", "{} times {}", "{} minus {}", "{} + {} + {}",
    "{}.{} + {}", "{} + {}.{}", "{}{:03} + {}", "{} + {}{:03}", "{}{:03} + {}{:03}",
)  # fmt: skip
SMALL_WORDS = "the a of in is and to for you me it this what".split()  # noqa: SIM905
