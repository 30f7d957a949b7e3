"""A client of an OpenAI chat API, for the commands that talk to a running server."""

import argparse
import base64
import io
import json
import os
import ssl
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

Message = dict[str, Any]

_CONNECT_SECONDS = 30
# The URLs are plain HTTP. An empty context spares httpx from loading certificates for each call.
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--api_key",
        "--api-key",
        default=os.environ.get("KIMI_K3_API_KEY"),
        metavar="KEY",
        help="default: $KIMI_K3_API_KEY",
    )


class ServerError(OSError):
    """The server refused a request, failed on it, or could not be reached."""


class Client:
    """Any thread may call it. As in `LLM.chat`, an `image` part holds bytes or a Pillow image."""

    def __init__(self, host: str, port: int, api_key: str | None = None) -> None:
        if "/" in host:
            raise ValueError(f"--host takes a name or an address, not the URL {host}; see --port")
        if not 0 < port <= 65535:
            raise ValueError(f"the port must be from 1 to 65535, not {port}")
        self._place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._drafts, self._lock = Counter[str](), threading.Lock()
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        with self._send("/v1/models") as response:
            self.model: str = json.loads(response.read())["data"][0]["id"]

    def complete(self, messages: list[Message], **fields: Any) -> dict[str, Any]:
        """Sends a chat without streaming, and returns the response's body."""
        with self._send("/v1/chat/completions", self._body(messages, fields)) as response:
            reply = json.loads(response.read())
        details = (reply.get("usage") or {}).get("completion_tokens_details") or {}
        with self._lock:
            for key in ("accepted_prediction_tokens", "prediction_cycles"):
                self._drafts[key] += details.get(key) or 0
        return reply

    def take_acceptance_length(self) -> float | None:
        """The mean acceptance length of the replies since the last call, if any had drafts."""
        with self._lock:
            drafts, self._drafts = self._drafts, Counter()
        cycles = drafts["prediction_cycles"]
        return 1 + drafts["accepted_prediction_tokens"] / cycles if cycles else None

    def stream(self, messages: list[Message], **fields: Any) -> Iterator[Message]:
        """The reply's deltas, as they arrive."""
        body = self._body(messages, fields | {"stream": True})
        with self._send("/v1/chat/completions", body) as response:
            for line in response.iter_lines():
                if not line.startswith("data:"):
                    continue
                if (data := line[5:].strip()) == "[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise ServerError(f"the server failed: {_error_text(data)}")
                yield from (choice["delta"] for choice in event["choices"])
            raise ServerError("the server closed the stream before the reply ended")

    def _body(self, messages: list[Message], fields: dict[str, Any]) -> str:
        given = {name: value for name, value in fields.items() if value is not None}
        return json.dumps({"model": self.model, "messages": list(map(_inline, messages)), **given})

    @contextmanager
    def _send(self, path: str, body: str | None = None) -> Iterator[httpx.Response]:
        """Each call has its own connection, since httpx's pool is slow with hundreds of them."""
        # A long reply, or a full queue, can take any time.
        timeout = httpx.Timeout(_CONNECT_SECONDS, read=None if body else _CONNECT_SECONDS)
        try:
            with httpx.stream(
                "POST" if body else "GET",
                f"http://{self._place}{path}",
                content=body,
                headers=self._headers,
                timeout=timeout,
                verify=_NO_TLS,
                trust_env=False,
            ) as response:
                if response.status_code != 200:
                    reason = _error_text(response.read().decode(errors="replace"))
                    raise ServerError(f"{self._place} answered {response.status_code}: {reason}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(
                f"no reply from {self._place}: {error}; is `kimi-k3 serve` running there?"
            ) from None
        except (ValueError, LookupError, TypeError):
            raise ServerError(
                f"{self._place} did not answer {path} as an OpenAI API does"
            ) from None


def _error_text(body: str) -> str:
    try:
        return json.loads(body)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return body[:200]


def _inline(message: Message) -> Message:
    """Returns the message with its images as data URLs."""

    def part(source: dict[str, Any]) -> dict[str, Any]:
        if (image := source.get("image")) is None:
            return source
        if not isinstance(image, bytes):
            image.save(file := io.BytesIO(), "PNG")
            image = file.getvalue()
        url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    if not isinstance(message["content"], list):
        return message
    return message | {"content": list(map(part, message["content"]))}
