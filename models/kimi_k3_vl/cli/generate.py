"""`kimi-k3 generate`: load a model, and answer the prompts on the command line."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kimi_k3_vl.chat.images.preprocess import ImageError, open_image
from kimi_k3_vl.chat.images.sources import read_file
from kimi_k3_vl.cli import flags, imports
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.request import SamplingParams
from kimi_k3_vl.weights.locate import is_demo

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "ignore_eos")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_arguments(parser)
    prompts = parser.add_argument_group("prompts (give one or more)")
    prompts.add_argument("--prompt", dest="prompts", action="append", metavar="TEXT")
    prompts.add_argument(
        "--ids", dest="prompts", action="append", type=_token_ids, metavar="1,2,3", help="token ids"
    )
    prompts.add_argument(
        "--image",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="goes with every prompt: before its text, or at a placeholder among its ids",
    )
    prompts.add_argument(
        "--chat",
        action="store_true",
        help="send text as a user's message; --image and demo imply this",
    )
    prompts.add_argument("--reasoning_effort", choices=("none", "low", "high", "max"))
    sampling = parser.add_argument_group("sampling (greedy by default)")
    sampling.add_argument(
        "--max_tokens", "--max-tokens", type=int, help="default: 32, or in chat the context"
    )
    sampling.add_argument("--temperature", type=float)
    sampling.add_argument("--top_p", "--top-p", type=float)
    sampling.add_argument("--top_k", "--top-k", type=int)
    sampling.add_argument("--seed", type=int)
    sampling.add_argument("--stop", action="append", metavar="TEXT")
    sampling.add_argument("--ignore_eos", "--ignore-eos", action="store_true")
    parser.add_argument("--json", action="store_true", help="print one JSON object a prompt")


def run(args: argparse.Namespace) -> int:
    flags.start_logging(args)
    options = flags.read_options(args)
    if not args.prompts:
        raise RequestError("give a prompt with --prompt TEXT or --ids 1,2,3")
    images = list(map(_read_image, args.image))
    texts = [isinstance(prompt, str) for prompt in args.prompts]
    implied = any(texts) if images else all(texts) and is_demo(args.model)
    chat = args.chat or args.reasoning_effort or implied
    if chat and not all(texts):
        raise RequestError("a chat takes --prompt, not --ids")
    if args.max_tokens is None and not chat:
        args.max_tokens = 32
    try:
        params = SamplingParams(**{name: getattr(args, name) for name in _SAMPLING})
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"--{first['loc'][0]}: {first['msg']}") from None
    # The import is deferred, so that --help and a mistyped option do not wait for torch.
    with imports.without_collection():
        from kimi_k3_vl.runner.llm import LLM

    with LLM(args.model, **dict(options)) as llm:
        if chat:
            parts = [{"type": "image", "image": image} for image in images]
            contents = [[*parts, {"type": "text", "text": text}] for text in args.prompts]
            chats = [[{"role": "user", "content": content}] for content in contents]
            results = llm.chat(chats, params, reasoning_effort=args.reasoning_effort)
        else:
            prompts = [
                {
                    "prompt" if is_text else "prompt_token_ids": prompt,
                    "multi_modal_data": {"image": images},
                }
                for prompt, is_text in zip(args.prompts, texts, strict=True)
            ]
            results = llm.generate(prompts, params)
        for result, is_text in zip(results, texts, strict=True):
            _print(result.outputs[0], args.json, is_text)
    return 0


def _print(reply: Any, as_json: bool, as_text: bool) -> None:
    if as_json:
        keys = ("text", "token_ids", "finish_reason", *(["message"] if reply.message else []))
        print(json.dumps({key: getattr(reply, key) for key in keys}))
        return
    if reasoning := (reply.message or {}).get("reasoning_content"):
        print(reasoning, file=sys.stderr)
    print(reply.text if as_text else ",".join(map(str, reply.token_ids)))


def _read_image(path: Path) -> bytes:
    """Checks the image now, so that a bad one is refused before the weights load."""
    try:
        open_image(data := read_file(path))
    except ImageError as error:
        raise RequestError(f"--image {path}: {error}") from None
    return data


def _token_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of token ids") from None
