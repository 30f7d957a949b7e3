"""`kimi-k3 serve`."""

import argparse
import ctypes
import gc
import ipaddress
import logging
import os
import resource
import socket
import sys
from contextlib import ExitStack, closing
from dataclasses import fields
from typing import Any, NoReturn

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli import flags, imports, signals
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.server.settings import ServerSettings
from kimi_k3_vl.weights.locate import model_name

logger = logging.getLogger(__name__)

_LIMITS = {
    "max_queue_size": (int, "N", "answer 429 once N requests are open beyond max_batch_size"),
    "max_upload_mib": (int, "MIB", "the memory for bodies that are arriving or being read"),
    "max_prompt_mib": (int, "MIB", "the memory for the prompts and images of open requests"),
    "upload_timeout": (float, "SECONDS", "answer 408 if a body takes longer to arrive"),
    "keep_alive_timeout": (int, "SECONDS", "keep an idle connection for this long"),
    "stall_timeout": (float, "SECONDS", "fail if a step makes no progress for this long"),
    "shutdown_timeout": (float, "SECONDS", "after SIGTERM, give open requests this long"),
}
_TEARDOWN_SECONDS = 5  # After --shutdown_timeout, the ranks have this long to stop in good order.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # These are mallopt's parameters.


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
        help="every route but /health needs it; default: $KIMI_K3_API_KEY",
    )
    parser.add_argument(
        "--fixed_sampling",
        action="store_true",
        help="in chat, refuse the sampling settings that Moonshot's own service refuses",
    )
    parser.add_argument(
        "--allowed_origins",
        type=lambda text: text.replace(",", " ").split(),
        default=(),
        metavar="LIST",
        help="web origins that may call the server (CORS), separated by commas, or *",
    )
    parser.add_argument(
        "--metrics_port",
        type=int,
        metavar="PORT",
        help="also serve /metrics and /health here, without the API key",
    )
    for name, (kind, unit, meaning) in _LIMITS.items():
        default, text = getattr(ServerSettings, name), f"{meaning}; default: %(default)s"
        parser.add_argument(f"--{name}", type=kind, default=default, metavar=unit, help=text)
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
    settings = ServerSettings(**{f.name: getattr(args, f.name) for f in fields(ServerSettings)})
    # These are imported late, so that --help and a mistyped option do not wait for torch.
    with imports.without_collection():
        import torch

        from kimi_k3_vl.runner.engine import Engine
        from kimi_k3_vl.runner.launch import join_world
        from kimi_k3_vl.server.app import Server, bind

    if args.model is None and (options.dtype == "float32" or not torch.cuda.is_available()):
        raise ValueError("a real-size rank runs only on a GPU, and needs 110 GB of it: give MODEL")
    join_world(model, options)  # Only rank 0 goes on to take the port.
    with ExitStack() as stack:
        ports = [args.port] if args.metrics_port is None else [args.port, args.metrics_port]
        if args.port and args.port == args.metrics_port:
            raise ValueError("--metrics_port must differ from --port")
        listeners = [stack.enter_context(bind(args.host, port)) for port in ports]
        engine = stack.enter_context(closing(Engine(model, options)))
        server = Server(engine, args.served_model_name or model_name(engine.directory), settings)

        def abort() -> NoReturn:
            engine.worker.ranks.abort()
            os._exit(1)  # Cleaning up could wait for ever on a stalled step or a broken GPU.

        signals.watch(server.stop, abort, settings.shutdown_timeout + _TEARDOWN_SECONDS)
        tune_process()
        _listen(listeners, args, server.service.model_name)
        server.run(*listeners)
        if server.service.thread.failure:
            abort()
    return 0


def tune_process() -> None:
    # Neither a full collection nor another thread's turn may last as long as a step.
    gc.freeze()
    sys.setswitchinterval(0.0005)
    # After a large body, glibc would raise these thresholds until each thread's arena kept 64 MiB.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 << 20)
    # Each connection takes a descriptor, and the usual soft limit is smaller than the queue.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    for library in ("httpx", "httpcore", "PIL"):  # They would log clients' URLs and metadata.
        logging.getLogger(library).setLevel(logging.CRITICAL)


def _listen(listeners: list[socket.socket], args: argparse.Namespace, name: str) -> None:
    if not args.api_key and not ipaddress.ip_address(listeners[0].getsockname()[0]).is_loopback:
        logger.warning("anyone who can reach %s may use this server: see --api_key", args.host)
    host = f"[{args.host}]" if ":" in args.host else args.host
    for listener in listeners:
        listener.listen()
    url, *metrics_urls = (f"http://{host}:{each.getsockname()[1]}" for each in listeners)
    for metrics_url in metrics_urls:
        logger.info("metrics are at %s/metrics", metrics_url)
    logger.info("serving %s at %s", name, url)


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
