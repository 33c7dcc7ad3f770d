"""`bulkhead gateway`: the OpenAI-style API alone, in front of one Triton or several."""

import socket
from functools import partial

from bulkhead.cli.addresses import GRPC_ADDRESS, PORTS, add_address, servers
from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import printable, show_warnings
from bulkhead.errors import InvalidArgument
from bulkhead.launch import traces
from bulkhead.launch.api_key import KEY_VARIABLE, api_key, key_notice
from bulkhead.launch.ports import reachable
from bulkhead.values import integer, number


def main(arguments: list[str]) -> None:
    parser = Parser("gateway", epilog=f"If ${KEY_VARIABLE} is set, clients must send it as their API key.")
    add_address(parser, "the address to listen on")
    parser.add_argument("--port", type=int, default=9000, help="default: %(default)s; 0 picks a free one")
    line = "serve only this model; may be repeated (default: every Bulkhead model)"
    parser.add_argument("--model", "--name", action="append", default=[], metavar="NAME", help=line)
    line = "how long open streams may go on after SIGTERM (default: %(default)s)"
    parser.add_argument("--exit-timeout-s", default="30", metavar="SECONDS", help=line)
    line = "send each request once, and end it with an error if its server goes down"
    parser.add_argument("--no-resume", action="store_true", help=line)
    line = "how long a request that was cut off waits for a server (default: %(default)s)"
    parser.add_argument("--resume-timeout-s", default="300", metavar="SECONDS", help=line)
    line = "requests leave a replica that has been silent this long (default: %(default)s)"
    parser.add_argument("--silence-timeout-s", default="5", metavar="SECONDS", help=line)
    line = "send OpenTelemetry spans there, by OTLP over HTTP"
    parser.add_argument(traces.FLAG, metavar="URL", help=line)
    options = parser.parse(arguments)
    # --host alone says only where to listen.
    replicas = servers(options) if options.servers or options.grpc_port != PORTS["grpc"] else [GRPC_ADDRESS]
    if options.openai_port is not None:
        options.port = integer(0, 65535)("--openai-port", options.openai_port)
    client_options = {
        "address": replicas,
        "resume": not options.no_resume,
        "resume_timeout_s": number(0, 86_400)("--resume-timeout-s", options.resume_timeout_s),
        "silence_timeout_s": number(0, 86_400, above=True)("--silence-timeout-s", options.silence_timeout_s),
    }
    exit_timeout_s = number(0, 86_400)("--exit-timeout-s", options.exit_timeout_s)
    key, endpoint = api_key(), options.otlp_traces_endpoint
    endpoint = None if endpoint is None else traces.check_endpoint(endpoint)
    show_warnings()
    # Imported here, so that --help needs no extra.
    from bulkhead.gateway.process import run

    with _listen(options.host, options.port) as listener:
        port = listener.getsockname()[1]
        lines = [f"Gateway to {', '.join(replicas)}", f"  OpenAI   http://{reachable(options.host, port)}/v1"]
        summary = printable("\n".join([*lines, *key_notice(options.host, port)]))
        on_ready = partial(print, summary, flush=True)
        run(listener, client_options, options.model, key, exit_timeout_s, on_ready, endpoint)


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
