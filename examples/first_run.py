"""Serve the demo model through a target, stream the answers to a few questions, and stop.

Needs no GPU and no download.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from kimi_k3_vl.cli.chat import show
from kimi_k3_vl.cli.client import Client

CONFIG = Path(__file__).with_name("tp16_moetp4ep4.yaml")
ENVIRONMENT = {
    "TRTLLM_MODELING_V2": "require",
    "OMP_NUM_THREADS": "1",  # A rank's tensors are too small to share among threads.
}
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


def wait_for_port(server: subprocess.Popen[str]) -> int:
    """Shows the server's log until it says where it listens."""
    assert server.stderr
    for line in server.stderr:
        print(line, end="", flush=True)
        if found := re.search(r"serving .* at http://.*:(\d+)", line):
            return int(found[1])
    sys.exit(f"the server exited with status {server.wait()}")


def converse(client: Client) -> None:
    def ask(question: str, image: Image.Image | None = None, **fields: object) -> list[dict]:
        print(f"\n> {question}" + (" (with a drawing of a blue triangle)" if image else ""))
        parts = [{"type": "image", "image": image}] if image else []
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
        return [*messages, show(client.stream(messages, temperature=0, **fields))]

    brief = {"reasoning_effort": "none"}
    ask("What is 347 + 58?")
    ask(
        "The code for apple is 4821. The code for pear is 7305. What is the code for apple?",
        **brief,
    )

    drawing = Image.new("RGB", (84, 84), "white")
    ImageDraw.Draw(drawing).polygon([(42, 12), (12, 72), (72, 72)], "blue")
    ask("What is in this image?", drawing, **brief)

    messages = ask("What is the weather in Oslo?", tools=[WEATHER_TOOL], **brief)
    for call in messages[-1].get("tool_calls", ()):
        print("(the tool says)", result := '{"temperature": -3, "sky": "snowy"}')
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    show(client.stream(messages, temperature=0, tools=[WEATHER_TOOL], **brief))


def main() -> None:
    # fp32 runs on the CPU, which is quicker at it than at bf16. A GPU would need nvcc first.
    arguments = ["serve", "demo", "--config", os.path.relpath(CONFIG)]
    arguments += ["--set", "dtype=float32", "--set", "stream_interval=1", "--port", "0"]
    print("TRTLLM_MODELING_V2=require kimi-k3", *arguments, flush=True)
    server = subprocess.Popen(
        [sys.executable, "-m", "kimi_k3_vl.cli.main", *arguments],
        env=os.environ | ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        converse(Client("localhost", wait_for_port(server)))
    except BaseException:
        server.terminate()
        print(server.communicate()[1], end="")
        raise
    server.terminate()
    log = server.communicate()[1]
    sys.exit(log if server.returncode else 0)


if __name__ == "__main__":
    main()
