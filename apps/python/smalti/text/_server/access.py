"""Who may use the server. One suite of tests holds it and smalti-serve to the same rules."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers

from smalti.text._server.refusal import Refusal
from smalti.text._server.settings import ServerOptions


def _name_of(host: str) -> str:
    """'Example.COM.:80' is example.com, and '[::1]:80' is ::1."""
    parts = re.fullmatch(r"\[(.*)\](?::\d*)?|([^:]*):\d*", host)
    return ((parts[1] or parts[2] or host) if parts else host).removesuffix(".").lower()


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def _is_allowed(host: str, options: ServerOptions) -> bool:
    """A page can point its own site's name at 127.0.0.1, and only Host gives that away."""
    if not host or "*" in options.allowed_hosts:  # A probe may send none, and a browser never
        return True
    name = _name_of(host)
    return is_loopback(name) or name in map(_name_of, options.allowed_hosts)


def _is_from_another_site(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site only over TLS and to loopback, and Origin with every POST."""
    if site := headers.get("sec-fetch-site"):
        return site.endswith("-site")
    origin = headers.get("origin", "")
    return bool(origin) and not origin.endswith(f"://{headers.get('host', '')}")


def screen(method: str, headers: Headers, options: ServerOptions, *, is_open: bool) -> None:
    """Refuses a request by its header. An open path needs no token."""
    if len(headers.getlist("host")) > 1:
        raise Refusal(400, "there is more than one Host header")
    if not _is_allowed(host := headers.get("host", ""), options):
        raise Refusal(403, f'this server is not "{host:.255}"; see --allowed-host')
    if method not in ("GET", "HEAD") and _is_from_another_site(headers):
        raise Refusal(403, "another site's pages may not use this server")
    if options.token is None or is_open:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(
        token.encode(), options.token.encode()
    ):
        message = "the request needs the header Authorization: Bearer TOKEN"
        raise Refusal(401, message, code="invalid_api_key")
