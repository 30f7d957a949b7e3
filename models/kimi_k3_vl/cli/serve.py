"""`kimi-k3 serve`."""

import argparse
import ipaddress
import logging
import os
import signal
from contextlib import closing

from kimi_k3_vl.cli import flags

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_arguments(parser)
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--served_model_name", metavar="NAME", help="default: the folder's name")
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


def run(args: argparse.Namespace) -> int:
    flags.start_logging(args)
    options = flags.read_options(args)
    if args.api_key is not None and args.api_key.split() != [args.api_key]:
        raise ValueError("the API key must not be empty or hold spaces")
    # Imported late, so that --help and a mistyped option do not wait for torch.
    from kimi_k3_vl.runner.engine import Engine
    from kimi_k3_vl.runner.launch import join_world
    from kimi_k3_vl.server.app import Server, bind

    join_world()  # only rank 0 goes on to take the port
    with bind(args.host, args.port) as listener, closing(Engine(args.model, options)) as engine:
        name = args.served_model_name or engine.directory.resolve().name
        server = Server(engine, name, args.api_key, args.fixed_sampling)
        if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("anyone who can reach %s may use this server: see --api_key", args.host)
        # uvicorn raises the signal again once it has drained, which by default would skip cleanup.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        listener.listen()
        host = f"[{args.host}]" if ":" in args.host else args.host
        port = listener.getsockname()[1]
        logger.info("serving %s at http://%s:%d", server.service.model_name, host, port)
        server.run(listener)
    return 1 if server.service.thread.failure else 0
