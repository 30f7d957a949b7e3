"""`kimi-k3 chat`: talk to a running server from the terminal."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from kimi_k3_vl.chat.events import CallArguments, CallStart, Event, Reasoning, Text
from kimi_k3_vl.chat.images.preprocess import ImageError, open_image
from kimi_k3_vl.chat.images.sources import read_file
from kimi_k3_vl.chat.openai_format import assemble
from kimi_k3_vl.cli.client import Client, Message, ServerError, add_server_arguments

_HELP = "/image FILE adds a picture to the next message, /clear starts again, and /quit leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _HELP
    add_server_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--reasoning_effort", choices=("none", "low", "high", "max"))
    parser.add_argument("--max_tokens", "--max-tokens", type=int, help="of each reply")
    parser.add_argument("--temperature", type=float)


def run(args: argparse.Namespace) -> int:
    client = Client(args.host, args.port, args.api_key)
    fields = {key: getattr(args, key) for key in ("reasoning_effort", "max_tokens", "temperature")}
    start = [{"role": "system", "content": args.system}] if args.system else []
    messages: list[Message] = start
    images: list[Message] = []
    status, interactive = 0, sys.stdin.isatty()
    if interactive:
        print(f"Talking to {client.model}. {_HELP}")
    while (line := _read_line("> " if interactive else "")) != "/quit":
        command, _, rest = line.partition(" ")
        try:
            if command == "/clear":
                messages, images = start, []
            elif command == "/image":
                images.append(_image_part(rest.strip().strip("'\"")))
            elif line:
                content = [*images, {"type": "text", "text": line}] if images else line
                asked, images = [*messages, {"role": "user", "content": content}], []
                messages = [*asked, show(client.stream(asked, **fields))]
        except (ServerError, ImageError) as error:
            print(f"error: {error}", file=sys.stderr)
            status = 0 if interactive else 2
        except KeyboardInterrupt:
            if not interactive:
                raise
            print("\n(stopped; that turn is forgotten)")
    return status


def show(deltas: Iterable[Message]) -> Message:
    """Prints a reply as it arrives, and returns it whole."""
    seen, shown = [], None
    for event in _events(deltas):
        seen.append(event)
        label = {Reasoning: "(thinking) ", Text: ""}.get(type(event), "(calling) ")
        heading = "" if label == shown else "\n" * (shown is not None) + label
        text = f"{event.name} " if isinstance(event, CallStart) else event.text
        print(heading + text, end="", flush=True)
        shown = label
    print(flush=True)
    return assemble(seen)


def _events(deltas: Iterable[Message]) -> Iterator[Event]:
    for delta in deltas:
        if text := delta.get("reasoning_content"):
            yield Reasoning(text)
        if text := delta.get("content"):
            yield Text(text)
        for call in delta.get("tool_calls") or ():
            if name := call["function"].get("name"):
                yield CallStart(call["index"], call["id"], name)
            if text := call["function"].get("arguments"):
                yield CallArguments(call["index"], text)


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).removeprefix("\ufeff").strip()
    except EOFError:
        return "/quit"


def _image_part(name: str) -> Message:
    if not name:
        raise ImageError("/image needs the name of a file")
    try:
        open_image(data := read_file(Path(name).expanduser()))
    except ImageError as error:
        raise ImageError(f"{name}: {error}") from None
    return {"type": "image", "image": data}
