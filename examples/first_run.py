"""Serve a small random checkpoint through a target, send it one request, and stop.

Needs no GPU and no download. The weights are random, so the reply is token ids with no meaning.
"""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ORACLE = ROOT / "tests" / "oracle"
REQUEST = {"prompt": [11, 22, 33, 44], "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def wait_for_port(server: subprocess.Popen[str]) -> int:
    """Shows the server's log until it says where it listens."""
    assert server.stderr
    for line in server.stderr:
        print(line, end="", flush=True)
        if found := re.search(r"serving .* at http://.*:(\d+)", line):
            return int(found[1])
    sys.exit(f"the server exited with status {server.wait()}")


def complete(port: int) -> None:
    print(f"\nPOST /v1/completions {json.dumps(REQUEST)}", flush=True)
    connection = http.client.HTTPConnection("localhost", port, timeout=600)
    connection.request(
        "POST", "/v1/completions", json.dumps(REQUEST), {"Content-Type": "application/json"}
    )
    response = connection.getresponse()
    print(response.status, response.read().decode(), end="\n\n", flush=True)
    if response.status != 200:
        sys.exit(1)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "tiny-k3")
        make = [sys.executable, f"{ORACLE}/make_checkpoint.py", f"{ORACLE}/tiny", str(model)]
        subprocess.run(make, check=True, stdout=subprocess.DEVNULL)
        config = ROOT / "examples" / "tp16_moetp4ep4.yaml"
        # This checkpoint's heads are too small for the kernels; float32 keeps it on the CPU.
        arguments = f"serve {model.name} --port 0 --set dtype=float32 --config".split()
        print("TRTLLM_MODELING_V2=require kimi-k3", *arguments, config, flush=True)
        server = subprocess.Popen(
            [sys.executable, "-m", "kimi_k3_vl.cli.main", *arguments, str(config)],
            cwd=scratch,
            env=os.environ | {"TRTLLM_MODELING_V2": "require"},
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            complete(wait_for_port(server))
        finally:
            server.terminate()
            print(server.communicate()[1], end="")
        sys.exit(server.returncode)


if __name__ == "__main__":
    main()
