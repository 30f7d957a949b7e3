"""`kimi-k3 serve` under a cap on its memory, against bodies up to the size limit."""

import http.client
import os
import random
import re
import resource
import threading
import time
from pathlib import Path

import httpx
import pytest

from kimi_k3_vl.server.body import MAX_BODY_BYTES
from tests.chat.support import write_vocabulary
from tests.runner.processes import KIMI_K3, started
from tests.server.chatting import random_llm
from tests.server.costly import ROUTES, SHAPES, costly_body, draw_size

MB = 1_000_000
# A call may cost a fixed amount, and so much for each megabyte, up to a ceiling.
SECONDS = 1.0, 1.5, 5.0
BYTES = 60 * MB, 50 * MB, 12 * MAX_BODY_BYTES
CAP = 1500 * MB
REPORTED = [
    ("bad stop ids", "/v1/completions", 3 * MB),
    ("unknown keys", "/v1/chat/completions", 6 * MB),
    ("empty lists", "/v1/chat/completions", 9 * MB),
    ("stop ids of many prompts", "/v1/completions", MB),
    ("words", "/v1/completions", 30 * MB),
]


def allowed(bound, size):
    fixed, each, ceiling = bound
    return min(fixed + each * size / MB, ceiling)


class Usage:
    """What Linux reports of a process."""

    def __init__(self, pid):
        self._folder = Path(f"/proc/{pid}")

    def seconds(self):
        user, system = (self._folder / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def bytes(self, name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", (self._folder / "status").read_text())[1])

    def reset_peak(self):
        (self._folder / "clear_refs").write_text("5")
        return self.bytes("VmHWM")


def cases(rng):
    """Each shape goes to every route small, and to one large. Each route gets the size limit."""
    for shape in SHAPES:
        yield from ((shape, path, draw_size(rng, 4000, MB // 8)) for path in ROUTES)
        yield shape, rng.choice(ROUTES), draw_size(rng, MB, MAX_BODY_BYTES // 2)
    for shape, path in zip(rng.sample(SHAPES, len(ROUTES)), ROUTES, strict=True):
        yield shape, path, MAX_BODY_BYTES
    yield from REPORTED


@pytest.mark.timeout(280)
def test_each_body_costs_time_and_memory_in_proportion_to_its_bytes(tmp_path):
    random_llm(write_vocabulary(tmp_path)).shutdown()  # This writes the configs.
    serve = ["serve", tmp_path, "--host", "127.0.0.1", "--port", 0, "--max_seq_len", 256]
    serve += ["--set", "load_format=dummy", "--set", "dtype=float32"]
    with started([*KIMI_K3, *serve]) as process:
        url = next(
            m[1] for line in process.stdout if (m := re.search(r"serving .* at (\S+)", line))
        )
        threading.Thread(target=process.stdout.read, daemon=True).start()
        usage, statuses = Usage(process.pid), set()
        resource.prlimit(process.pid, resource.RLIMIT_DATA, [usage.bytes("VmData") + CAP] * 2)
        idle = http.client.HTTPConnection(url.removeprefix("http://"))
        idle.request("GET", "/health")
        idle.getresponse().read()
        reused_at = time.monotonic() + 7
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            for shape, path, size in cases(random.Random(0)):
                body = costly_body(shape, path, size)
                seconds, held = usage.seconds(), usage.reset_peak()
                response = client.post(path, content=body)
                case = shape, path, size, response.text[:200]
                assert response.status_code in (200, 400, 404, 413), case
                assert usage.seconds() - seconds <= allowed(SECONDS, size), case
                assert usage.bytes("VmHWM") - held <= allowed(BYTES, size), case
                statuses.add(response.status_code)
        assert statuses == {200, 400, 404, 413}

        # A connection that has been idle all this time is still open.
        time.sleep(max(0, reused_at - time.monotonic()))
        idle.request("GET", "/health")
        assert idle.getresponse().status == 200
        idle.close()
