"""A thinking block's signature. It proves nothing here, but it carries the thinking that a client hides."""

import base64
import hashlib

_CARRIES = "text:"


def sign(thinking: str, omitted: bool) -> str:
    data = thinking.encode()
    return _CARRIES + base64.b64encode(data).decode() if omitted else hashlib.sha256(data).hexdigest()


def omitted_thinking(signature: object) -> str:
    """Empty for the signature of another server."""
    if isinstance(signature, str) and signature.startswith(_CARRIES):
        try:
            return base64.b64decode(signature.removeprefix(_CARRIES)).decode()
        except ValueError:
            pass
    return ""
