"""`kimi-k3 tune`: find a target's tilings for the GPU that is present."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.bench.pipeline import deployment_for
from kimi_k3_vl.bench.tune import tune
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.thresholds import TOKEN_TILES
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.weights.locate import locate_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, choices=routing.TARGETS)
    parser.add_argument(
        "--pp", "--pp_size", type=int, default=1, metavar="N", help="stages of the whole step"
    )
    parser.add_argument("--tiles", metavar="N,N", help="only these token tiles (default: all)")
    parser.add_argument("--sites", metavar="NAME,NAME", help="only these sites (default: all)")
    parser.add_argument(
        "--drafter",
        nargs="?",
        const=REAL_SIZE / "drafter",
        metavar="DIR",
        help="tune the drafter's sites instead, for this config (default: RedHatAI's shape)",
    )
    parser.add_argument("--layers", type=int, default=8, help="layers of the sweep (default: 8)")
    parser.add_argument("--model", default=REAL_SIZE, metavar="DIR", help="another config's folder")
    parser.add_argument(
        "--write", action="store_true", help="write the target's tilings.yaml instead of printing"
    )


def run(args: argparse.Namespace) -> int:
    for flag, value in (("--pp", args.pp), ("--layers", args.layers)):
        if value < 1:
            raise ConfigError(f"{flag} must be 1 or more, not {value}")
    tiles = list(map(int, _chosen("--tiles", args.tiles, list(map(str, TOKEN_TILES)))))
    sites = _chosen("--sites", args.sites, routing.target_sites(args.target))
    directory, drafter = locate_config(args.model), None
    if args.drafter:
        drafter = DrafterConfig.load(locate_config(args.drafter))
        drafter.check_fits(ModelConfig.load(directory))
    if not torch.cuda.is_available():
        raise ConfigError("tuning needs a CUDA GPU; a real-size rank needs 110 GB of it")
    with torch.inference_mode():
        deployment = deployment_for(args.target, directory, args.pp, drafter)
        tilings = tune(deployment, args.layers, tiles, sites, partial(print, file=sys.stderr))
    if args.write:
        tilings.path.write_text(tilings.text(), encoding="utf-8")
        print(f"wrote {tilings.arch} in {tilings.path}")
    else:
        print(tilings.text(), end="")
    return 0


def _chosen(flag: str, text: str | None, known: Sequence[str]) -> list[str]:
    names = known if text is None else [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"{flag}: {unknown[0]!r} is not one of {', '.join(known)}")
    return [name for name in known if name in names]
