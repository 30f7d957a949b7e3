"""What the APIs share: a server's resources, and the steps that prepare one call."""

import json
import logging
import threading
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import Any, TypeVar

from kimi_k3_vl.chat.conversation import Conversation
from kimi_k3_vl.chat.images.inputs import MultimodalInputs
from kimi_k3_vl.chat.prompt import encode
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.chat import Chats, check_sampling
from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.runner.request import Request, SamplingParams
from kimi_k3_vl.server import body
from kimi_k3_vl.server.async_engine import EngineThread
from kimi_k3_vl.server.errors import ApiError
from kimi_k3_vl.server.memory import Lease, MemoryBudget
from kimi_k3_vl.server.pools import Pools
from kimi_k3_vl.server.settings import ServerSettings

logger = logging.getLogger(__name__)

MAX_COUNTED = 1 << 21  # This is twice K3's context, so a client can learn by how much it is over.
MAX_ECHOED = 1 << 21  # A reply may repeat this many prompt tokens and logprobs.

_ECHOED_BYTES = 300  # A logprob takes about this much, as an object and then as JSON.
_LOGGED_NAMES = 256
_LOGGED_NAME_CHARS = 64

_T = TypeVar("_T")


class Service:
    def __init__(self, engine: Engine, model_name: str, settings: ServerSettings) -> None:
        self.engine, self.model_name, self.settings = engine, model_name, settings
        self.thread = EngineThread(engine, settings.max_queue_size, settings.stall_timeout)
        self.chats, self.pools = Chats(engine), Pools()
        self.uploads = MemoryBudget(settings.max_upload_mib, "--max_upload_mib")
        self.prompts = MemoryBudget(settings.max_prompt_mib, "--max_prompt_mib")
        self.interrupts: set[Callable[[Exception], None]] = set()  # Each open call has one.
        self._logged_names, self._lock = set[str](), threading.Lock()

    def check_model(self, name: str | None) -> None:
        """Clients that are given the checkpoint's path send that, so its last part counts too."""
        known = (self.model_name, self.engine.directory.resolve().name)
        if name and name != self.model_name and name.rstrip("/").rpartition("/")[2] not in known:
            problem = f"does not exist; this server has {self.model_name!r}"
            message = f"the model {name[:256]!r} {problem}"
            raise ApiError(404, message, "model", "model_not_found", f"the model {problem}")

    def log_unknown(self, fields: Iterable[str], known: Collection[str]) -> None:
        """Logs each unknown field's name the first time that it is seen."""
        for name in islice((name for name in fields if name not in known), _LOGGED_NAMES):
            name = name[:_LOGGED_NAME_CHARS]
            with self._lock:
                if name in self._logged_names or len(self._logged_names) == _LOGGED_NAMES:
                    continue
                self._logged_names.add(name)
            logger.warning("ignoring the unknown request field %a", name)


class Call:
    """One HTTP request from its upload on. Its costly steps run off the event loop."""

    def __init__(self, service: Service, data: bytearray, upload: Lease, prompts: Lease) -> None:
        self.service, self.prompts = service, prompts
        self._data, self._upload, self._size = data, upload, len(data)

    async def parse(self, parser: Callable[[Service, dict[str, Any]], _T]) -> _T:
        return await self.run(lambda: parser(self.service, body.parse(self._data, self._upload)))

    async def run(self, job: Callable[[], _T]) -> _T:
        """Runs a job whose cost is in proportion to the body."""
        return await self.service.pools.run("text", self._size, job)

    async def prepare_chat(self, chat: Conversation, params: SamplingParams) -> list[Request]:
        service, chats = self.service, self.service.chats
        check_sampling(chat, params)
        service.thread.check_room(params.n)
        images = await self._fetch(chat)
        tokens, schema_size = await self.run(
            lambda: (chats.tokenize(chat, images), _schema_size(chat))
        )
        length = len(tokens) + images.extra_tokens
        self.prompts.take(length * body.VALUE_BYTES + images.decoded_bytes)
        grammar = None
        if chat.is_constrained:
            grammar = await service.pools.run("schemas", schema_size, lambda: chats.compile(chat))

        def finish() -> list[Request]:
            return chats.requests(chat, params, tokens, images, grammar)

        if images:
            return await service.pools.run("images", images.num_pixels, finish)
        if grammar and params.n > 1:  # Each choice gets a copy of the grammar.
            return await service.pools.run("schemas", schema_size * params.n, finish)
        return await self.run(finish)

    async def tokenize_chat(self, chat: Conversation) -> tuple[list[int], MultimodalInputs]:
        """The prompt, which may be longer than the context, with one placeholder an image."""
        tokenizer, images = self.service.chats.tokenizer, await self._fetch(chat)
        tokens = await self.run(lambda: encode(chat, tokenizer, images.add, check_counted))
        self.prompts.take(len(tokens) * body.VALUE_BYTES)
        return tokens, images

    def reserve_echo(self, requests: list[Request], param: str) -> int:
        """Makes room for a reply that repeats the prompts. Returns its tokens and logprobs."""
        alternatives = requests[0].params.prompt_logprobs
        each = 1 if alternatives is None else alternatives + 2
        if (size := each * sum(request.prompt_len for request in requests)) > MAX_ECHOED:
            raise RequestError(
                f"{param}: the reply would hold more than the limit of {MAX_ECHOED} prompt tokens "
                "and logprobs",
                param,
            )
        self.prompts.take(size * _ECHOED_BYTES)
        return size

    async def _fetch(self, chat: Conversation) -> MultimodalInputs:
        images, before = self.service.engine.images.multimodal(), self._upload.size
        await images.prefetch(chat.images(), self._upload.take)
        self._size += self._upload.size - before
        return images


def check_counted(count: int) -> None:
    if count > MAX_COUNTED:
        raise RequestError(f"the prompt has more than the limit of {MAX_COUNTED} tokens", "prompt")


def _schema_size(chat: Conversation) -> int:
    """The characters that the grammar's compiler has to read."""
    parts: list[Any] = [t.parameters.value if t.strict else t.name for t in chat.callable_tools]
    parts += [chat.response_format.schema.value] if chat.response_format else []
    parts += [p for p in chat.prefill.parts if isinstance(p, str)] if chat.prefill else []
    return sum(len(json.dumps(part)) for part in parts) if chat.is_constrained else 0
