"""`kimi-k3 generate`."""

import argparse
import json

from pydantic import ValidationError

from kimi_k3_vl.cli import flags
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.request import SamplingParams

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "ignore_eos")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_arguments(parser)
    prompts = parser.add_argument_group("prompts (give one or more)")
    prompts.add_argument("--prompt", dest="prompts", action="append", metavar="TEXT")
    prompts.add_argument(
        "--ids", dest="prompts", action="append", type=_token_ids, metavar="1,2,3", help="token ids"
    )
    sampling = parser.add_argument_group("sampling (greedy by default)")
    sampling.add_argument("--max_tokens", "--max-tokens", type=int, default=32)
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
    try:
        params = SamplingParams(**{name: getattr(args, name) for name in _SAMPLING})
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"--{first['loc'][0]}: {first['msg']}") from None
    # Imported late, so that --help and a mistyped option do not wait for torch.
    from kimi_k3_vl.runner.llm import LLM

    with LLM(args.model, **dict(options)) as llm:
        for result in llm.generate(args.prompts, params):
            reply = result.outputs[0]
            if args.json:
                keys = ("text", "token_ids", "finish_reason")
                print(json.dumps({key: getattr(reply, key) for key in keys}))
            elif result.prompt is None:
                print(",".join(map(str, reply.token_ids)))
            else:
                print(reply.text)
    return 0


def _token_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of token ids") from None
