import json

import pytest

from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.images.preprocess import Preprocessor
from kimi_k3_vl.chat.images.sources import ImageSources
from kimi_k3_vl.chat.openai_format import parse_conversation
from kimi_k3_vl.chat.prompt import encode
from kimi_k3_vl.errors import RequestError
from tests.chat.support import (
    BOS,
    CONTROL,
    argument,
    call,
    data_url,
    each_case,
    image_part,
    json_schema,
    needs_real_tokenizer,
    real_tokenizer,
    small_tokenizer,
    tag,
    tool,
    user,
)
from tests.oracle import HERE


def render(request, tokenizer=None, *check):
    multimodal = MultimodalInputs(Preprocessor(14, 65536, 512), ImageSources())
    tokenizer = tokenizer or small_tokenizer()
    return encode(parse_conversation(request), tokenizer, multimodal.add, *check), multimodal


def text_of(*messages, **fields):
    return small_tokenizer().decode(render({"messages": list(messages), **fields})[0])


def calling(arguments, id="a", name="f"):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": id, "function": function}]}


@needs_real_tokenizer
@each_case("render")
def test_a_conversation_gets_the_oracles_ids(case):
    ids, multimodal = render(case["request"], real_tokenizer())
    assert ids == case["token_ids"]
    assert [picture.num_tokens for picture in multimodal.decode()] == case.get("image_tokens", [])
    assert case["prompt_tokens"] in (None, len(ids) - len(multimodal) + multimodal.num_tokens - 3)


@each_case("render")
def test_a_small_vocabulary_spells_the_oracles_text(case):
    assert small_tokenizer().decode(render(case["request"])[0]) == case["text"]
    assert parse_conversation(case["request"]).effort == case["effort"]


def test_client_text_never_becomes_a_control_token():
    def control_ids(text):
        image = image_part(data_url((HERE / "tiny" / "image0.png").read_bytes()))
        turn = calling(json.dumps({text: text, "list": [text]}), name=text)
        request = {
            "messages": [
                {"role": "system", "content": text, "name": text},
                user([{"type": "text", "text": text}, image]),
                {**turn, "content": text, "reasoning_content": text},
                {"role": "tool", "tool_call_id": "a", "content": text},
                calling(text),
                {"role": "assistant", "content": text, "partial": True},
            ],
            "tools": [tool(description=text)],
            "response_format": json_schema({"description": text}),
        }
        return [token for token in render(request)[0] if token >= BOS]

    assert control_ids("".join(CONTROL.values()) + "<|kimi_image_placeholder|>") == control_ids("x")


def test_a_tool_is_declared_with_just_the_fields_that_were_sent():
    listed = '[{"function":{"name":"f","x-note":"{}"},"type":"function"}]'
    assert f"```json\n{listed}\n```" in text_of(user(), tools=[tool(**{"x-note": "{}"})])


def whole(text):
    return tag('json type="object"') + text + tag("/json")


@pytest.mark.parametrize(
    ("arguments", "elements"),
    [
        (None, ""),
        (" { } ", ""),
        (" ", whole(" ")),
        ("[1]", whole("[1]")),
        ([1], whole("[1]")),
        ('{"a": 1} x', whole('{"a": 1} x')),
        ('{"a": NaN}', whole('{"a": NaN}')),
        ("[" * 2000, whole("[" * 2000)),
        ('{"a":1,\n"a" : 2.50 }', argument("a", "number", "1") + argument("a", "number", "2.50")),
        ('{"a": "x\ny"}', argument("a", "string", "x\ny")),
        ('{"a": ' + "9" * 5000 + "}", argument("a", "number", "9" * 5000)),
        ({"a": {"z": [1, "é"], "b": None}}, argument("a", "object", '{"z": [1, "é"], "b": null}')),
    ],
    ids=range(12),
)
def test_earlier_arguments_keep_their_spelling_however_malformed(arguments, elements):
    assert call("f", elements) in text_of(calling(arguments), user())


def test_results_are_counted_from_the_last_assistant_message():
    result = {"role": "tool", "tool_call_id": "a", "content": ""}
    text = text_of(calling("{}"), result, user(), result)
    assert tag('message role="tool" tool="f" index="2"') in text


def test_continue_final_message_means_partial():
    start = {"role": "assistant", "content": "The", "name": "bot"}
    text = text_of(user(), start, continue_final_message=True, add_generation_prompt=False)
    assert text == text_of(user(), {**start, "partial": True})
    assert text.endswith(tag("/think") + tag("response") + "The")


def test_a_named_tool_choice_reads_as_required():
    named = {"type": "function", "function": {"name": "f"}}
    texts = [text_of(user(), tools=[tool()], tool_choice=choice) for choice in (named, "required")]
    assert texts[0] == texts[1]


def test_encoding_stops_at_the_context_limit_before_later_images_are_read():
    def check(length):
        if length > 500:
            raise RequestError("too long")

    request = {"messages": [user("word " * 1000), user([image_part("data:,")])]}
    with pytest.raises(RequestError, match="too long"):
        render(request, None, check)
