"""OpenAI's Responses, without stored state: `POST /v1/responses`."""

from kimi_k3_vl.server.api.protocol import Generation
from kimi_k3_vl.server.api.responses.reply import Response
from kimi_k3_vl.server.api.responses.request import parse
from kimi_k3_vl.server.service import Call

_CHARS_A_TOKEN = 4


async def create(call: Call) -> Generation:
    rendering, params, chat = await call.parse(parse)
    call.prompts.take(rendering.repeated_chars)
    response = Response(call.service, await call.prepare_chat(chat, params), rendering)
    response.echoed = rendering.repeated_chars // _CHARS_A_TOKEN
    return response
