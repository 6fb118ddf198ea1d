"""Declares the options of `tfexport gateway`."""

from collections.abc import Sequence
from dataclasses import dataclass

# This environment variable holds the API key.
API_KEY_VARIABLE = "TFEXPORT_API_KEY"
DEFAULT_MAX_BODY_BYTES = 4 * 2**20
DEFAULT_MAX_REPLY_BYTES = 32 * 2**20
DEFAULT_MAX_IN_FLIGHT = 64


@dataclass(frozen=True)
class Settings:
    """Holds the options of one gateway."""

    host: str = "127.0.0.1"
    port: int = 8000
    metrics_port: int | None = None
    api_key: str = ""
    allow_no_key: bool = False
    # On loopback, `Host` and `Origin` may name these besides this machine.
    allowed_hosts: Sequence[str] = ()
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES
    max_in_flight: int = DEFAULT_MAX_IN_FLIGHT
    # This is the default for a request that has no `truncate` field.
    truncate: bool = False
