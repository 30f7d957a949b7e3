"""`kimi-k3 build`: compile kernels into the cache. Needs nvcc, but no GPU."""

import argparse
import logging
from dataclasses import replace

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.config import machine, requirements
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.environment import cache_folder
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.dry_run import kernels_of
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.core import build
from kimi_k3_vl.ops.core.check import cell_kernels
from kimi_k3_vl.weights.locate import locate_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="MODEL", help="a folder with config.json, or a Hub id")
    parser.add_argument(
        "--config", metavar="YAML", help="build for these options only (default: every target)"
    )
    parser.add_argument(
        "--drafter", metavar="DIR", help="also build for this drafter, if there is no --config"
    )
    parser.add_argument("--cells", action="store_true", help="build for every op's certified cells")
    parser.add_argument(
        "--sm", metavar="MAJOR.MINOR", help="9.0, 10.0 or 10.3 (default: this machine's)"
    )


def run(args: argparse.Namespace) -> int:
    if not (args.model or args.cells):
        raise ConfigError("say what to build: --model DIR, --cells, or both")
    if args.drafter and (args.config or not args.model):
        raise ConfigError("--drafter needs --model; with --config, set speculative_config there")
    arch = machine.local_arch() if args.sm is None else machine.parse_arch(args.sm)
    if arch not in requirements.GPU_ARCHS:
        raise ConfigError(f"there are no kernels for {arch}: pass --sm 9.0, 10.0 or 10.3")
    logging.basicConfig(level=logging.INFO, format="%(message)s")  # The builder logs its progress.
    with torch.no_grad():
        kernels = cell_kernels() if args.cells else set()
        for model_class, deployment in _models(args, arch) if args.model else ():
            for peer_memory in (True, False):
                kernels |= kernels_of(model_class, deployment, peer_memory)
    built = build.build(kernels, arch)
    print(f"{len(kernels)} kernels in {cache_folder() / arch}; {built} were built now")
    return 0


def _models(args: argparse.Namespace, arch: str) -> list[tuple[type, Deployment]]:
    config = ModelConfig.load(locate_config(args.model))
    if args.config:
        deployment = Options.load(args.config, {}, []).deployment(config, arch, locate_config)
        requirements.check(deployment)
        return [(routing.resolve(deployment, "auto"), deployment)]
    deployments = [
        Deployment(config, routing.target_mapping(name), arch) for name in routing.TARGETS
    ]
    if args.drafter:
        drafter = DrafterConfig.load(locate_config(args.drafter))
        drafter.check_fits(config)
        deployments += [replace(d, speculation=drafter.kind, drafter=drafter) for d in deployments]
    decisions = [routing.route(deployment) for deployment in deployments]
    wanted = decisions[-len(routing.TARGETS) :]  # those with the drafter, if there is one
    if not any(decision.target for decision in wanted):
        raise ConfigError(wanted[0].refusal())
    models = [
        (routing.target_class(decision.target), deployment)
        for decision, deployment in zip(decisions, deployments, strict=True)
        if decision.target
    ]
    # A sharded cache adds the same kernels to every target, and an FP8 cache adds none.
    model_class, plain = models[0]
    sharded = replace(plain, mapping=replace(plain.mapping, dcp_size=2))
    return [*models, (model_class, sharded)] if routing.route(sharded).target else models
