"""The API key of the OpenAI application."""

from __future__ import annotations

import contextlib
import ipaddress
import os

from raypar.errors import UsageError
from raypar.serve.openai.arguments import Arguments

KEY_VARIABLE = "RAYPAR_API_KEY"


def key_for(arguments: Arguments, host: str | None) -> str:
    """Return the key, which is empty if clients need none. Raises if Serve's `host` would then let the network in."""
    key = arguments.api_key.get_secret_value() if arguments.api_key else os.environ.get(KEY_VARIABLE, "")
    if not key and not arguments.no_api_key and not _is_loopback(host):
        raise UsageError(
            f"This server would answer anyone who can reach {host}. Set {KEY_VARIABLE}, on every node if a Serve config "
            "starts it. To go without a key all the same, pass --no-api-key, or the argument no_api_key=True."
        )
    return key


def _is_loopback(host: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return host in (None, "localhost") or ipaddress.ip_address(host or "").is_loopback
    return False
