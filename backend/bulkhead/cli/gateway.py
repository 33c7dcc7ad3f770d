"""`bulkhead gateway`: the OpenAI-style API alone, in front of a Triton that runs elsewhere."""

import re
import socket
from functools import partial

from bulkhead.cli.addresses import GRPC_ADDRESS, HOST
from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import printable, show_warnings
from bulkhead.errors import InvalidArgument
from bulkhead.launch import traces
from bulkhead.launch.api_key import KEY_VARIABLE, api_key, key_notice
from bulkhead.launch.ports import reachable
from bulkhead.values import number, show


def main(arguments: list[str]) -> None:
    parser = Parser("gateway", epilog=f"If ${KEY_VARIABLE} is set, clients must send it as their API key.")
    line = "Triton's gRPC address (default: %(default)s)"
    parser.add_argument("--server", default=GRPC_ADDRESS, metavar="HOST:PORT", help=line)
    parser.add_argument("--host", default=HOST, help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=9000, help="default: %(default)s; 0 picks a free one")
    line = "serve only this model; may be repeated (default: every Bulkhead model)"
    parser.add_argument("--model", action="append", default=[], metavar="NAME", help=line)
    line = "how long open streams may go on after SIGTERM (default: %(default)s)"
    parser.add_argument("--exit-timeout-s", default="30", metavar="SECONDS", help=line)
    line = "send OpenTelemetry spans there, by OTLP over HTTP"
    parser.add_argument(traces.FLAG, metavar="URL", help=line)
    options = parser.parse(arguments)
    if not re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):[0-9]{1,5}", options.server):
        raise InvalidArgument(f"--server must be the HOST:PORT of Triton's gRPC, not {show(options.server)}")
    exit_timeout_s = number(0, 86_400)("--exit-timeout-s", options.exit_timeout_s)
    key, endpoint = api_key(), options.otlp_traces_endpoint
    endpoint = None if endpoint is None else traces.check_endpoint(endpoint)
    show_warnings()
    # Imported here, so that --help needs no extra.
    from bulkhead.gateway.process import run

    with _listen(options.host, options.port) as listener:
        port = listener.getsockname()[1]
        lines = [f"Gateway to {options.server}", f"  OpenAI   http://{reachable(options.host, port)}/v1"]
        summary = printable("\n".join([*lines, *key_notice(options.host, port)]))
        on_ready = partial(print, summary, flush=True)
        run(listener, options.server, options.model, key, exit_timeout_s, on_ready, endpoint)


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InvalidArgument(f"--port must be between 0 and 65535, not {port}")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise InvalidArgument(
            f"cannot listen on {host} port {port}: {cause}; change --host or --port"
        ) from None
