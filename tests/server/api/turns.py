"""One tool round trip about an image, for each API to spell in its own way."""

import base64

from PIL import Image

from tests.chat.support import ANSWER, FINISH, argument, call, calls, data_url, image_bytes

PNG = image_bytes(Image.new("RGB", (56, 30), "red"))
IMAGE_URL = data_url(PNG)
IMAGE_BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()},
}
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
ARGUMENTS = {"q": 'é "x"'}
CALLING = "Hm." + ANSWER + "On it." + calls(call("f", argument("q", "string", ARGUMENTS["q"])))
ANSWERING = "Ah." + ANSWER + "Red." + FINISH


def whole_pages(tokens):
    """What the next turn reuses after a prompt and reply that usage counts as this many tokens.

    Usage leaves out three of the prompt's tokens, and the reply's last is never fed to the model.
    """
    return (tokens + 3 - 1) // 64 * 64
