"""Admit only a browser that has shown the server's token. Every user of a login node can reach the port."""

import secrets
from html import escape

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

HEALTH_PATH = "/_stcore/health"  # It answers "ok" and nothing else.
COOKIE_DAYS = 30
_FORM = """<!doctype html>
<html lang="en"><meta name="viewport" content="width=device-width"><title>moescope</title>
<body style="color-scheme: light dark; background: Canvas; color: CanvasText; font: 16px/1.5 system-ui;
             max-width: 34em; margin: 15vh auto; padding: 0 1em">
<h1>moescope</h1>
<p>{cause} Open the address that <code>moescope dashboard</code> printed, or paste it here.</p>
<form>{view}<input name="token" type="password" aria-label="Token" size="40" autofocus> <button>Open</button></form>
"""


class RequireToken:
    """ASGI middleware. An address with `?token=` leaves a cookie, which every other request needs."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app = app
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == HEALTH_PATH:
            await self.app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        # A browser shares cookies among a host's ports, and a user may have a dashboard on each of several.
        cookie = f"moescope-token-{request.url.port}"
        has_cookie = self._matches(request.cookies.get(cookie, ""))
        offered = request.query_params.get("token")
        answer: ASGIApp
        if scope["type"] == "websocket":
            answer = self.app if has_cookie else WebSocketClose()
        elif offered is None:
            answer = self.app if has_cookie else _form(request, "This dashboard needs its token.")
        elif has_cookie or self._matches(offered.rpartition("token=")[2].strip()):
            answer = self._admit(request, cookie)
        else:
            answer = _form(request, "That is not this dashboard's token. Each start has a new one.")
        await answer(scope, receive, send)

    def _matches(self, offered: str) -> bool:
        return secrets.compare_digest(offered.encode(), self.token.encode())

    def _admit(self, request: HTTPConnection, cookie: str) -> Response:
        """Go on to the same view without the token, so that a link which is copied from there does not carry it."""
        query = request.url.remove_query_params("token").query
        response = RedirectResponse(f"./?{query}" if query else "./", status_code=303)
        response.set_cookie(cookie, self.token, max_age=COOKIE_DAYS * 86400, httponly=True, samesite="lax")
        return response


def _form(request: HTTPConnection, cause: str) -> Response:
    """Ask for the token, and keep the view that the link named."""
    view = "".join(
        f'<input type="hidden" name="{escape(name)}" value="{escape(value)}">'
        for name, value in request.query_params.multi_items()
        if name != "token"
    )
    return HTMLResponse(_FORM.format(cause=cause, view=view), status_code=403)
