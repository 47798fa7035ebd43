"""Who may use the server: the checks of a request's Host, its Origin and its API key.

Without them, any web page that the user visits could use a server on loopback: directly, which its Origin
reveals, or by pointing its own DNS name at this machine, which its Host reveals.
"""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import re
import secrets
import socket
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from shoal.errors import ShoalError
from shoal.serve.errors import ApiError, error_response

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?", re.ASCII)
_ORIGIN = re.compile(rf"\*|[a-z][a-z0-9+.-]*://{_HOST.pattern}", re.ASCII)
_KEY = re.compile(r"[!-~]+")
_PROXY_HEADERS = {"forwarded", "x-forwarded-for", "x-real-ip"}


@dataclass(frozen=True)
class Access:
    """`hosts` and `origins` are allowed besides the server's own."""

    api_key: str | None = None
    hosts: Collection[str] = ()
    origins: Collection[str] = ()
    is_loopback: bool = True

    @classmethod
    def for_listener(
        cls, api_key: str | None, hosts: Iterable[str], origins: Iterable[str], *, is_loopback: bool
    ) -> Access:
        """Validate the user's settings, and make a key if other machines or all web pages could connect."""
        if api_key is not None and not _KEY.fullmatch(api_key):
            raise ShoalError("the API key must be printable ASCII, without spaces, and not empty")
        allowed_origins = set(map(_parse_origin, origins))
        if api_key is None and (not is_loopback or "*" in allowed_origins):
            api_key = f"sk-{secrets.token_hex(24)}"
        allowed_hosts = set(map(_parse_host, hosts))
        if not is_loopback:
            machine = socket.gethostname().lower()
            allowed_hosts |= {machine, f"{machine.partition('.')[0]}.local"}
        return cls(api_key, allowed_hosts, allowed_origins, is_loopback)

    def check_source(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._allows_host(_host_name(host)):
            raise ApiError(f"the Host {host!r} is not allowed: start the server with --allow-host", 403)
        own_origins = (None, f"http://{host}", f"https://{host}")
        if not (origin in own_origins or origin in self.origins or "*" in self.origins):
            raise ApiError(f"the Origin {origin!r} is not allowed: start the server with --allow-origin", 403)

    def check_key(self, headers: Headers) -> None:
        if self.api_key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode(), self.api_key.encode()) for key in given):
            problem = "the API key is wrong" if any(given) else "this server needs its API key"
            raise ApiError(f"{problem}: send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'", 401)

    def may_see_secrets(self, request: HTTPConnection) -> bool:
        """Whether a client sent the API key, or is on this machine.

        A proxy on loopback and a page of an allowed origin both act for others, so they need the key.
        """
        if self.api_key is not None:
            with contextlib.suppress(ApiError):
                self.check_key(request.headers)
                return True
        headers, host = request.headers, request.headers.get("host", "").lower()
        is_direct = headers.get("origin") in (None, f"http://{host}") and not _PROXY_HEADERS & set(headers)
        peer = request.client.host if request.client else ""
        return is_direct and _is_loopback(peer) and _is_loopback(_host_name(host))

    def _allows_host(self, name: str) -> bool:
        """An IP address cannot be rebound, and behind NAT the server does not know all of its own."""
        if name == "localhost" or name in self.hosts:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self.is_loopback
        except ValueError:
            return False


class Guard:
    """Middleware that refuses what `access` does not allow. The `public` paths need no key."""

    def __init__(self, app: ASGIApp, access: Access, public: Collection[str]) -> None:
        self._app, self._access, self._public = app, access, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app = HTTPConnection(scope), self._app
        try:
            self._access.check_source(request.headers)
            if scope["path"] not in self._public:
                self._access.check_key(request.headers)
        except ApiError as error:
            app = await error_response(request, error)
        await app(scope, receive, send)


def _host_name(host: str) -> str:
    """The name or address in a Host header, or nothing if it is malformed."""
    match = _HOST.fullmatch(host)
    return match[1] or match[2].removesuffix(".") if match else ""


def _is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _parse_host(text: str) -> str:
    if not (name := _host_name(text.lower())):
        raise ShoalError(f"{text!r} is not a host name: write it as in llm.example.com")
    return name


def _parse_origin(text: str) -> str:
    if not _ORIGIN.fullmatch(origin := text.lower().removesuffix("/")):
        raise ShoalError(f"{text!r} is not an origin: write it as in http://localhost:3000, or * for all")
    return origin
