"""A chat server whose random model can be guided towards a script."""

import json
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest

from kimi_k3_vl import LLM
from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.runner.request import Request
from tests import oracle
from tests.chat.support import user
from tests.server.support import serving

# A GPU node may lack it, and must still be able to collect its own tests.
openai = pytest.importorskip("openai")
streaming = pytest.importorskip("openai.lib.streaming.chat")

URL = "/v1/chat/completions"


class Steering:
    """Makes the script's next token the likeliest. The request's own grammar still has its say."""

    def __init__(self, script, grammar):
        self.script, self.grammar = list(script), grammar

    def mask(self, logits):
        if self.script:
            logits[self.script[0]] += 1e4
        if self.grammar:
            self.grammar.mask(logits)

    def advance(self, token):
        self.script = self.script[1:] if self.script[:1] == [token] else []
        if self.grammar:
            self.grammar.advance(token)


@dataclass
class Chat:
    engine: Engine
    http: httpx.Client
    openai: openai.OpenAI
    script: str = ""
    last: Request | None = None

    def post(self, script="", **body):
        self.script = script
        return self.http.post(URL, json={"messages": [user()], "reasoning_effort": "low", **body})

    def whole(self, script="", **body):
        response = self.post(script, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def prompt_ids(self, path, **body):
        """What the engine is given for a body on any route."""
        self.script = ""
        response = self.http.post(path, json={"max_tokens": 1, **body})
        assert response.status_code == 200, response.text
        return self.last.tokens[: self.last.prompt_len]

    def chunks(self, script="", **body):
        *events, done, rest = self.post(script, stream=True, **body).text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def streamed(self, script="", **body):
        """The completion that the openai package puts together from a stream."""
        self.script, state = script, streaming.ChatCompletionStreamState()
        body = {"model": "k3", "messages": [user()], **body}
        for chunk in self.openai.chat.completions.create(stream=True, **body):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot


def random_llm(folder, vocab_size=512, ids=(), **options):
    """The tiny case cut to two layers, with the real patch limit. `ids` moves its special ids."""
    config, pixels = (
        json.loads((oracle.HERE / "tiny" / name).read_text())
        for name in ("config.json", "preprocessor_config.json")
    )
    config.update(ids)
    config["text_config"] |= {"vocab_size": vocab_size, "num_hidden_layers": 2}
    config["text_config"]["linear_attn_config"] |= {"kda_layers": [1], "full_attn_layers": [2]}
    pixels["media_proc_cfg"]["in_patch_limit"] = 65536
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return LLM(folder, load_format="dummy", dtype="float32", max_seq_len=1024, **options)


@contextmanager
def chatting(engine, **settings):
    def add(request):
        request.constraint = Steering(engine.tokenizer.encode(chat.script), request.constraint)
        chat.last = request
        Engine.add(engine, request)

    engine.add = add
    with serving(engine, **settings) as http:
        client = openai.OpenAI(
            base_url=str(http.base_url.join("/v1")),
            api_key=settings.get("api_key", "unused"),
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        with client:
            yield (chat := Chat(engine, http, client))
