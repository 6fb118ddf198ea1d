"""Parses addresses of the form `SCHEME://HOST:PORT/NAME[/versions/N | /labels/LABEL]`."""

import ipaddress
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tfexport.errors import InputError

_DEFAULT_PORTS = {"grpc": 8500, "grpcs": 443, "http": 8501, "https": 443}
_ENDPOINT = re.compile(r"[^/]+:[0-9]+(/|$)")
_PATH = re.compile(
    r"(?:/v1/models)?/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/([^/:]+))?(?::predict)?/?"
)


@dataclass(frozen=True)
class Address:
    """This is the parsed address of a served model. `text` is what the user wrote."""

    text: str
    scheme: str
    # The server, as HOST:PORT.
    endpoint: str
    name: str
    version: int | None
    label: str | None

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("grpcs", "https")

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.endpoint.rpartition(":")[0].strip("[]"))


def is_address(name: str) -> bool:
    """Tells whether `name` starts with the scheme of a served model, such as `grpc://`."""
    scheme, separator, _ = name.partition("://")
    return bool(separator) and scheme in _DEFAULT_PORTS


def is_folder(target: str) -> bool:
    """Tells whether `target` names a folder rather than a server.

    A bare HOST:PORT counts as a mistyped address, unless a folder has that name.
    """
    return "://" not in target and (not _ENDPOINT.match(target) or Path(target).exists())


def certificate_for(target: str, ca_cert: Path | None) -> Path | None:
    """Returns `ca_cert` if `target` uses TLS, and otherwise None.

    One `--ca-cert` serves all of a command's targets, though only some may use TLS.
    """
    return ca_cert if is_address(target) and parse_address(target).uses_tls else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def foreign_header(headers: Mapping[str, str], allowed: Collection[str] = ()) -> str | None:
    """Returns `Host` or `Origin` if that header names neither this machine nor an `allowed` host.

    A web page can send requests to a loopback port, and can read the replies once its own name
    resolves to 127.0.0.1. Either way, one of these two headers has the page's name.
    """
    for name, prefix in (("Host", "//"), ("Origin", "")):
        if name in headers:
            try:
                host = urlsplit(prefix + headers[name]).hostname or ""
            except ValueError:
                host = ""
            if not (is_loopback(host) or host in allowed):
                return name
    return None


def endpoint(host: str, port: int) -> str:
    """Returns HOST:PORT, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def missing_scheme_error(text: str) -> InputError:
    """Returns the error for an address that starts with HOST:PORT."""
    whole = text if "/" in text.rstrip("/") else f"{text.rstrip('/')}/NAME"
    return InputError(
        f"{text!r} is not an address, since it has no scheme. Write grpc://{whole} if that is the "
        f"server's port for gRPC, or http://{whole} if it is the one for REST."
    )


def parse_address(text: str) -> Address:
    if _ENDPOINT.match(text):
        raise missing_scheme_error(text)
    try:
        url = urlsplit(text)
        port = url.port or _DEFAULT_PORTS[url.scheme]
        path_match = _PATH.fullmatch(url.path)
        if url.scheme in _DEFAULT_PORTS and url.hostname and path_match and not url.query:
            name, version, label = path_match.groups()
            number = None if version is None else int(version)
            host_and_port = endpoint(url.hostname, port)
            label = unquote(label) if label else None
            return Address(text, url.scheme, host_and_port, unquote(name), number, label)
    except (ValueError, KeyError):
        pass
    raise InputError(
        f"{text!r} is not an address. Write grpc://HOST:PORT/NAME, with /versions/N after it to "
        "pin a version. The schemes are grpc, grpcs, http and https."
    )
