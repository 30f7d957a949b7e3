"""`kimi-k3 serve`."""

import argparse
import gc
import ipaddress
import logging
import os
import signal
import sys
from contextlib import closing
from typing import Any

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli import flags
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.weights.locate import model_name

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_arguments(parser, needs_model=False)
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--served_model_name", metavar="NAME", help="default: its id or folder")
    parser.add_argument(
        "--api_key",
        "--api-key",
        default=os.environ.get("KIMI_K3_API_KEY"),
        metavar="KEY",
        help="every route but /health needs it as a bearer token; default: $KIMI_K3_API_KEY",
    )
    parser.add_argument(
        "--fixed_sampling",
        action="store_true",
        help="in chat, refuse the sampling settings that Moonshot's own service refuses",
    )
    parser.add_argument(
        "--max_queue_size",
        type=int,
        default=1024,
        metavar="N",
        help="answer 429 once N requests are open beyond max_batch_size; default: %(default)s",
    )
    parser.add_argument(
        "--stall_timeout",
        type=float,
        default=25,
        metavar="SECONDS",
        help="fail if a step makes no progress for this long; default: %(default)s",
    )
    parser.add_argument(
        "--loopback",
        action="store_true",
        help="run one rank alone, to measure it; without MODEL, a real-size one with dummy weights",
    )


def run(args: argparse.Namespace) -> int:
    flags.start_logging(args)
    options = flags.read_options(args)
    if args.loopback or options.loopback:
        options = _in_loopback(options, real_size=args.model is None)
    elif args.model is None:
        raise ValueError("give MODEL, the checkpoint's folder, or --loopback")
    model = args.model or REAL_SIZE
    if args.max_queue_size < 0 or not args.stall_timeout > 0:
        raise ValueError("--max_queue_size must be 0 or more, and --stall_timeout more than 0")
    if args.api_key is not None and args.api_key.split() != [args.api_key]:
        raise ValueError("the API key must not be empty or hold spaces")
    # Imported late, so that --help and a mistyped option do not wait for torch.
    import torch

    from kimi_k3_vl.runner.engine import Engine
    from kimi_k3_vl.runner.launch import join_world
    from kimi_k3_vl.server.app import Server, bind

    if args.model is None and (options.dtype == "float32" or not torch.cuda.is_available()):
        raise ValueError("a real-size rank runs only on a GPU, and needs 110 GB of it: give MODEL")
    join_world(model, options)  # only rank 0 goes on to take the port
    with bind(args.host, args.port) as listener, closing(Engine(model, options)) as engine:
        name = args.served_model_name or model_name(engine.directory)
        server = Server(
            engine, name, args.api_key, args.fixed_sampling, args.max_queue_size, args.stall_timeout
        )
        if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("anyone who can reach %s may use this server: see --api_key", args.host)
        # uvicorn raises the signal again once it has drained, which by default would skip cleanup.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        # Neither a full collection nor another thread's turn may last as long as a step.
        gc.freeze()
        sys.setswitchinterval(0.0005)
        listener.listen()
        host = f"[{args.host}]" if ":" in args.host else args.host
        port = listener.getsockname()[1]
        logger.info("serving %s at http://%s:%d", server.service.model_name, host, port)
        server.run(listener)
        if server.service.thread.failure:
            engine.worker.ranks.abort()
            os._exit(1)  # cleaning up could wait for ever on a stalled step or a broken GPU
    return 0


def _in_loopback(options: Options, real_size: bool) -> Options:
    """Settings that were not given select the first target."""
    defaults: dict[str, Any] = {"load_format": "dummy"} if real_size else {}
    given, mapping = options.model_fields_set, routing.target_mapping(routing.TARGETS[0])
    if "tensor_parallel_size" not in given or options.tensor_parallel_size == mapping.tp_size:
        defaults["tensor_parallel_size"] = mapping.tp_size
        if not options.moe_tensor_parallel_size and not options.moe_expert_parallel_size:
            defaults["moe_tensor_parallel_size"] = mapping.moe_tp_size
            defaults["moe_expert_parallel_size"] = mapping.moe_ep_size
    if not os.environ.get(routing.MODE_VARIABLE):
        defaults["modeling_v2"] = "require"
    chosen = options.model_dump(include=given)
    return Options.from_dict(defaults | chosen | {"loopback": True})
