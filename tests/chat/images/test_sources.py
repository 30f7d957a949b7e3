import base64
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kimi_k3_vl.chat.images.preprocess import ImageError
from kimi_k3_vl.chat.images.sources import ImageSources

DATA = bytes(range(256))


@pytest.fixture
def site():
    """A web server on loopback. It records each path asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            moves = {"/moved": "/image", "/loop": "/loop"}
            moves["/away"] = f"http://localhost:{server.server_port}/image"
            self.send_response(302 if self.path in moves else 404 if self.path == "/gone" else 200)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(DATA)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "payload",
    [
        base64.b64encode(DATA),
        base64.encodebytes(DATA).replace(b"\n", b"\r\n"),
        base64.urlsafe_b64encode(DATA).rstrip(b"="),
    ],
    ids=["plain", "wrapped", "URL-safe"],
)
def test_data_urls_work_by_default(payload):
    assert ImageSources().read(f"data:image/jpeg;base64,{payload.decode()}") == DATA


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png,abc", "must look like"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png;base64,a*bc", "not valid base64"),
        ("iVBORw0KGgo", "must be a data:"),
    ],
)
def test_a_malformed_url_is_refused(url, message):
    with pytest.raises(ImageError, match=message):
        ImageSources().read(url)


def test_nothing_is_fetched_from_a_host_that_is_not_named(site):
    for hosts, host in (
        ((), site.host),
        (("localhost",), site.host),
        (("localhost",), f"localhost@{site.host}"),
        ((f"127.0.0.1:{site.server_port - 1}",), site.host),
    ):
        with pytest.raises(ImageError, match="allowed_media_domains"):
            ImageSources(hosts).read(f"http://{host}/image")
    assert site.asked == []


def test_a_named_host_is_fetched_and_may_redirect_to_a_named_host(site):
    for allowed in ("127.0.0.1", site.host):
        assert ImageSources((allowed,)).read(f"http://{site.host}/moved") == DATA
    assert ImageSources((site.host,)).read(f"http://{site.host}/é x?a=%20") == DATA
    assert site.asked[-1] == "/%C3%A9%20x?a=%20"


def test_a_fetch_uses_no_proxy(site, monkeypatch):
    """The site stands in for the proxy too, which would be asked for a whole URL."""
    monkeypatch.setenv("http_proxy", f"http://{site.host}")
    monkeypatch.setenv("no_proxy", "")
    assert ImageSources((site.host,)).read(f"http://{site.host}/direct") == DATA
    assert site.asked[-1] == "/direct"


@pytest.mark.parametrize(
    ("path", "message"),
    [("/away", "'localhost' is off"), ("/loop", "redirects"), ("/gone", "404"), ("/big", "limit")],
)
def test_a_fetch_that_goes_wrong_says_how(site, path, message):
    with pytest.raises(ImageError, match=message):
        ImageSources((site.host,)).read(f"http://{site.host}{path}", limit=100)
    assert set(site.asked) == {path}


def test_only_regular_files_inside_the_named_folder_are_read(tmp_path):
    (folder := tmp_path / "images").mkdir()
    inside, outside = folder / "a b.png", tmp_path / "images-private.png"
    inside.write_bytes(DATA)
    outside.write_bytes(DATA)
    (folder / "link.png").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    sources = ImageSources(folder=folder)
    assert sources.read(inside.as_uri()) == DATA
    with pytest.raises(ImageError, match="reading files is off"):
        ImageSources().read(inside.as_uri())
    for path in (outside, folder / "link.png", folder / ".." / outside.name, tmp_path / "absent"):
        with pytest.raises(ImageError, match="outside allowed_local_media_path"):
            sources.read(path.as_uri())
    with pytest.raises(ImageError, match="not a file"):
        sources.read((folder / "pipe").as_uri())
