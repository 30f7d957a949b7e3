"""Where an image's bytes come from. Only data URLs work unless the operator allows more."""

import base64
import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from kimi_k3_vl.chat.images.preprocess import ImageError

MAX_BYTES = 64 << 20  # of all the images in a request

_FETCH_SECONDS = 10.0
_MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_URL_MARKS = "%/?&=:@!$'()*+,;"


@dataclass(frozen=True)
class ImageSources:
    hosts: tuple[str, ...] = ()  # each a host, for any port, or host:port
    folder: Path | None = None

    def read(self, url: str, limit: int = MAX_BYTES) -> bytes:
        """At most `limit` bytes, or an ImageError."""
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return _within(_decode(url), limit)
        if scheme not in ("http", "https", "file"):
            raise ImageError("it must be a data:, https:, http: or file: URL")
        try:
            return self._open(url, limit) if scheme == "file" else self._fetch(url, limit)
        except ImageError:
            raise
        except (OSError, HTTPException, ValueError, RuntimeError) as error:
            raise ImageError(f"the image cannot be fetched: {error}") from None

    def _open(self, url: str, limit: int) -> bytes:
        if self.folder is None:
            raise ImageError("reading files is off; send a data URL (see allowed_local_media_path)")
        parts = urlsplit(url)
        path = Path(unquote(parts.path)).resolve()
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(self.folder.resolve()):
            raise ImageError("the file is outside allowed_local_media_path")
        return read_file(path, limit)

    def _fetch(self, url: str, limit: int) -> bytes:
        deadline = time.monotonic() + _FETCH_SECONDS
        for _ in range(_MAX_REDIRECTS + 1):
            parts = urlsplit(url)
            connection = self._connection(parts)
            try:
                target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
                headers = {"User-Agent": "kimi-k3", "Accept": "image/*"}
                connection.request("GET", quote(target, _URL_MARKS), headers=headers)
                with connection.getresponse() as response:
                    if response.status not in _REDIRECTS:
                        return _receive(response, limit, deadline)
                    url = urljoin(url, response.getheader("Location", ""))
            finally:
                connection.close()
        raise ImageError(f"the URL redirects more than {_MAX_REDIRECTS} times")

    def _connection(self, url: SplitResult) -> HTTPConnection:
        """The host that is checked is the host that is dialled, on every redirect too."""
        kind = {"http": HTTPConnection, "https": HTTPSConnection}.get(url.scheme)
        host, allowed = url.hostname or "", {host.lower() for host in self.hosts}
        port = url.port or (443 if url.scheme == "https" else 80)
        if kind is None or not {host, f"{host}:{port}"} & allowed:
            raise ImageError(
                f"fetching from {host[:255]!r} is off; send a data URL (see allowed_media_domains)"
            )
        return kind(host, port, timeout=_FETCH_SECONDS)


def read_file(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        if not path.is_file():
            raise ImageError(f"{path} is not a file")
        with path.open("rb") as file:
            return _within(file.read(limit + 1), limit)
    except OSError as error:
        raise ImageError(f"cannot read {path}: {error.strerror}") from None


def _decode(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise ImageError("a data URL must look like data:image/png;base64,...")
    try:
        # Clients wrap lines, drop the padding, or use the URL-safe alphabet.
        text = payload.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(text + b"=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ImageError("the data URL is not valid base64") from None


def _receive(response: HTTPResponse, limit: int, deadline: float) -> bytes:
    if response.status != 200:
        raise ImageError(f"the image's host answered with status {response.status}")
    data = bytearray()
    while len(data) <= limit and (piece := response.read1(1 << 16)):
        data += piece
        if time.monotonic() > deadline:
            raise ImageError(f"the image took more than {_FETCH_SECONDS:g} seconds to fetch")
    return _within(bytes(data), limit)


def _within(data: bytes, limit: int) -> bytes:
    if len(data) > limit:
        raise ImageError(f"the request's images take more than the limit of {MAX_BYTES} bytes")
    return data
