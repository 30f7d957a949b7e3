"""A real server on a thread of the test's process, so that a test can also see its engine."""

import json
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kimi_k3_vl.server.app import Server, bind
from kimi_k3_vl.server.settings import ServerSettings


@contextmanager
def serving(engine, name="k3", **settings):
    """Yields a client of the server."""
    server = Server(engine, name, ServerSettings(**settings))
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[listener], daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.stop()
            thread.join(60)


def metrics(client):
    """Each sample's value, by its name and its labels' values."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {" ".join([s.name, *s.labels.values()]): s.value for f in families for s in f.samples}


def complete(client, **body):
    response = client.post("/v1/completions", json={"temperature": 0, **body})
    assert response.status_code == 200, response.text
    return response.json()


def stream(client, **body):
    """The events before `[DONE]`."""
    response = client.post("/v1/completions", json={"temperature": 0, "stream": True, **body})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def named_events(response):
    """The events of a Responses or Messages stream."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def half_sent(client, path="/v1/completions", declared=1000, sent=10, headers=""):
    """A connection whose body stops short."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 120)
    head = f"POST {path} HTTP/1.1\r\nHost: k3\r\n{headers}Content-Length: {declared}\r\n\r\n"
    connection.sendall(head.encode() + b" " * sent)
    return connection


def status_of(connection):
    with connection:
        return int(connection.recv(12, socket.MSG_WAITALL)[9:])


@contextmanager
def slow_host():
    """Yields the `host:port` of a server that never finishes its headers, and its connections."""
    connections, done = [], threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.client_address)
            with suppress(OSError):
                self.request.sendall(b"HTTP/1.1 200 OK\r\n")
                while not done.wait(0.1):
                    self.request.sendall(b"X-Wait: 1\r\n")

    class Host(socketserver.ThreadingTCPServer):
        request_queue_size = 256

    with Host(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{host.server_address[1]}", connections
        finally:
            done.set()
            host.shutdown()
