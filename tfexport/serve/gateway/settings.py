"""The options of `tfexport gateway`."""

from collections.abc import Sequence
from dataclasses import dataclass

KEY_VARIABLE = "TFEXPORT_API_KEY"
DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_REPLY_BYTES, DEFAULT_MAX_IN_FLIGHT = 4 * 2**20, 32 * 2**20, 64


@dataclass(frozen=True)
class Settings:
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
    # This is for a request that does not say.
    truncate: bool = False
