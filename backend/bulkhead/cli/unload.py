"""`bulkhead unload`: take a model out of a running server, and wait until its memory is free."""

import contextlib
import http.client
import json
import time
from urllib.parse import quote

from bulkhead.cli.addresses import address
from bulkhead.cli.model_commands import ModelOnReplica, find, parse
from bulkhead.cli.terminal import WaitIndicator, one_line, say, show
from bulkhead.errors import DeadlineExceeded, Unavailable
from bulkhead.launch.access import admin_headers
from bulkhead.launch.api_key import api_key

_GATEWAY_TIMEOUT_S = 10.0


def main(arguments: list[str]) -> None:
    options = parse("unload", arguments, timeout_s=60)
    models = find(options)
    if options.openai_port is not None:
        _tell_gateway(address(options, "openai"), models[0].name)
    # All first, so that one replica's open streams do not leave the others serving.
    for model in models:
        model.control.unload(model.name)
    for model in models:
        _wait_until_gone(model)
        show(f"{model} is unloaded")


def _wait_until_gone(model: ModelOnReplica) -> None:
    progress = WaitIndicator(f"Waiting for the streams of {model}")
    try:
        while model.is_in("UNLOADING"):
            if progress.elapsed_s > model.timeout_s:
                raise DeadlineExceeded(
                    f"{model} takes no new requests, but is still held after {model.timeout_s:g} s; "
                    "it goes when every stream that has used it is closed, idle gRPC streams too"
                )
            progress.tick()
            time.sleep(0.1)
    finally:
        progress.clear()


def _tell_gateway(where: str, name: str) -> None:
    """That the model is meant to go, so that /health does not take it for a failure."""
    headers = admin_headers() | ({"Authorization": f"Bearer {key}"} if (key := api_key()) else {})
    try:
        with contextlib.closing(http.client.HTTPConnection(where, timeout=_GATEWAY_TIMEOUT_S)) as connection:
            connection.request("DELETE", f"/v1/models/{quote(name, safe='')}", headers=headers)
            response = connection.getresponse()
            status, reason = response.status, response.read(1 << 16).decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        cause = "it gives no HTTP answer" if isinstance(error, http.client.BadStatusLine) else error
        raise Unavailable(f"no gateway answers at {where}: {cause}; nothing was unloaded") from None
    with contextlib.suppress(ValueError, LookupError, TypeError):
        reason = json.loads(reason)["error"]["message"]
    if status == 405:
        say(f"The gateway at {where} is too old to be told, so its /health will fail.")
    # A gateway that has never seen the model will not miss it.
    elif status >= 300 and not (status == 404 and "there is no model" in reason):
        raise Unavailable(
            f"the gateway at {where} answered {status}: {one_line(reason)[:300]}; nothing was unloaded"
        )
