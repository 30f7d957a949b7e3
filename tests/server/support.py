"""A real server on a thread of the test's process, so that a test can also see its engine."""

import json
import threading
from contextlib import contextmanager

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
