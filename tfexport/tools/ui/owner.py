"""Tells the owner of the app from its visitors, by the token in the link that `ui` prints.

Headers cannot do that: a reverse proxy on this machine sends just what a browser here would.
"""

import hmac
from collections.abc import Mapping
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_COOKIE = "tfexport_token"
_VISITORS_UPLOAD_BYTES = 200 * 10**6


def is_owner(cookies: Mapping[str, str], token: str) -> bool:
    """Tells whether one of a request's cookies holds the app's `token`."""
    return any(
        name.startswith(_COOKIE) and _is_token(value, token) for name, value in cookies.items()
    )


def _is_token(candidate: str, token: str) -> bool:
    return hmac.compare_digest(candidate.encode(errors="replace"), token.encode())


class OwnerMiddleware:
    """Trades the link's token for a cookie, and bounds what visitors upload."""

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app = app
        self._token = token
        self._port = port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        if _is_token(request.query_params.get("token", ""), self._token):
            # The token leaves the address bar, so that no link that is copied later holds it.
            response = RedirectResponse("./", HTTPStatus.SEE_OTHER)
            # Browsers share cookies between ports, and two apps may run at once.
            name = f"{_COOKIE}_{self._port}"
            response.set_cookie(name, self._token, httponly=True, samesite="strict")
            return await response(scope, receive, send)
        if not is_owner(request.cookies, self._token):
            receive = _bounded(receive)
        return await self._app(scope, receive, send)


def _bounded(receive: Receive) -> Receive:
    """Wraps `receive`, so that it fails once a request's body is too large for a visitor."""
    size = 0

    async def counted() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > _VISITORS_UPLOAD_BYTES:
            megabytes = _VISITORS_UPLOAD_BYTES // 10**6
            raise HTTPException(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"A visitor may upload {megabytes} MB. Send a smaller file.",
            )
        return message

    return counted
