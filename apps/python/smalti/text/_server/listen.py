"""Runs the app under uvicorn."""

import functools
import resource
import signal
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from smalti._errors import InvalidInput
from smalti.text._server.connection import Connection
from smalti.text._server.refusal import log


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so that clients are refused while the models load."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            host, port, *_ = listener.getsockname()
            log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """As smalti-serve: the first signal drains and exits with 0, and a second one kills."""
        self.should_exit = True
        for each in signal.SIGINT, signal.SIGTERM:
            signal.signal(each, signal.SIG_DFL)


def listen(app: ASGIApp, listener: socket.socket, connections: int, client_timeout: float) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    config = uvicorn.Config(
        app,
        http=functools.partial(Connection, most=connections, timeout=client_timeout),  # type: ignore[arg-type]
        loop="uvloop",
        ws="none",
        lifespan="on",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=client_timeout,  # type: ignore[arg-type]
    )
    _Server(config).run([listener])
