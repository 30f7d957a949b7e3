"""Where an image's bytes come from. Only data URLs work unless the operator allows more."""

import asyncio
import base64
import functools
import ssl
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from kimi_k3_vl.chat.conversation import Located
from kimi_k3_vl.chat.images.preprocess import ImageError, blame

MAX_BYTES = 64 << 20  # This bounds the sum of a request's images.

_FETCH_SECONDS = 10.0
_MAX_REDIRECTS = 3
_CONNECTIONS = 8  # A request fetches this many images at a time.
_HEADERS = {"User-Agent": "kimi-k3", "Accept": "image/*", "Accept-Encoding": "identity"}

_tls_context = functools.cache(ssl.create_default_context)


@dataclass(frozen=True)
class ImageSources:
    hosts: tuple[str, ...] = ()  # Each is host:port, or a host alone for any port.
    folder: Path | None = None

    def read(self, url: str, limit: int = MAX_BYTES) -> bytes:
        """At most `limit` bytes, or an ImageError. A fetch blocks the calling thread."""
        if is_remote(url):
            # The fetch gets a thread of its own, since this one may already run an event loop.
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(asyncio.run, self._fetch_alone(url, limit)).result()
        if _scheme(url) == "data":
            return within(_decode(url), limit)
        if _scheme(url) != "file":
            raise ImageError("it must be a data:, https:, http: or file: URL")
        return self._open(url, limit)

    async def fetch(
        self, urls: Sequence[Located], reserve: Callable[[int], None]
    ) -> dict[str, bytes]:
        """Fetches a request's images under one deadline. `reserve` is told of each piece's size."""
        fetched: dict[str, bytes] = {}
        pending = iter({url.value: url for url in urls}.values())
        async with _Fetcher(self.hosts, MAX_BYTES, reserve) as fetcher:

            async def work() -> None:
                for url in pending:
                    with blame(url):
                        fetched[url.value] = await fetcher.fetch(url.value)

            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(_CONNECTIONS):
                        group.create_task(work())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return fetched

    async def _fetch_alone(self, url: str, limit: int) -> bytes:
        async with _Fetcher(self.hosts, limit, lambda size: None) as fetcher:
            return await fetcher.fetch(url)

    def _open(self, url: str, limit: int) -> bytes:
        if self.folder is None:
            raise ImageError("reading files is off; send a data URL (see allowed_local_media_path)")
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()
        except (OSError, ValueError, RuntimeError):
            raise ImageError("the URL does not name a file") from None
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(self.folder.resolve()):
            raise ImageError("the file is outside allowed_local_media_path")
        return read_file(path, limit)


class _Fetcher(httpx.AsyncClient):
    """Its fetches share a deadline and a limit on their bytes."""

    def __init__(self, hosts: Sequence[str], limit: int, reserve: Callable[[int], None]) -> None:
        super().__init__(headers=_HEADERS, verify=_tls_context(), timeout=None, trust_env=False)
        self._hosts, self._left, self._reserve = {host.lower() for host in hosts}, limit, reserve
        self._deadline = asyncio.get_running_loop().time() + _FETCH_SECONDS

    async def fetch(self, url: str) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline):
                return await self._follow(self.build_request("GET", url))
        except TimeoutError:
            raise ImageError(f"fetching took more than {_FETCH_SECONDS:g} seconds") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = f"the image cannot be fetched ({type(error).__name__})"
            raise ImageError(f"{cause}: {error}", cause=cause) from None

    async def _follow(self, request: httpx.Request) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            self._check_host(request.url)
            response = await self.send(request, stream=True)
            try:
                if response.next_request is None:
                    return await self._receive(response)
                request = response.next_request
            finally:
                await response.aclose()
        raise ImageError(f"the URL redirects more than {_MAX_REDIRECTS} times")

    def _check_host(self, url: httpx.URL) -> None:
        """The host that is checked is the host that is dialled, on every redirect too."""
        port = url.port or (443 if url.scheme == "https" else 80)
        if not ({url.host, f"{url.host}:{port}"} & self._hosts and 0 < port <= 65535):
            rule = "is off; send a data URL (see allowed_media_domains)"
            raise ImageError(
                f"fetching from {url.host[:255]!r} {rule}", cause=f"fetching from that host {rule}"
            )

    async def _receive(self, response: httpx.Response) -> bytes:
        if response.status_code != 200:
            raise ImageError(f"the image's host answered with status {response.status_code}")
        data = bytearray()
        async for piece in response.aiter_raw():
            self._left -= len(within(piece, self._left))
            self._reserve(len(piece))
            data += piece
        return bytes(data)


def is_remote(source: object) -> bool:
    return isinstance(source, str) and _scheme(source) in ("http", "https")


def read_file(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        if not path.is_file():
            raise ImageError(f"{path} is not a file", cause="it is not a file")
        with path.open("rb") as file:
            return within(file.read(limit + 1), limit)
    except OSError as error:
        raise ImageError(f"cannot read {path}: {error.strerror}", cause=error.strerror) from None


def within(data: bytes, limit: int) -> bytes:
    if len(data) > limit:
        raise ImageError(f"the request's images take more than the limit of {MAX_BYTES} bytes")
    return data


def _scheme(url: str) -> str:
    return url[:8].partition(":")[0].lower()


def _decode(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or header[-7:].lower() != ";base64":
        raise ImageError("a data URL must look like data:image/png;base64,...")
    try:
        # Clients wrap lines, drop the padding, or use the URL-safe alphabet.
        text = payload.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(text + b"=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ImageError("the data URL is not valid base64") from None
