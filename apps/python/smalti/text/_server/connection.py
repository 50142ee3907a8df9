"""The limits on a connection that uvicorn lacks, and that ASGI cannot see."""

import asyncio
import http
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from smalti.text._server.refusal import Refusal
from smalti.text._server.settings import HEADER_BYTES

_LINGER_SECONDS = 2


class Connection(HttpToolsProtocol):
    """Bounds the connections, a header's size, and the time to send one or to take a response."""

    def __init__(self, *, most: int, timeout: float, **uvicorns: Any) -> None:  # noqa: ANN401
        super().__init__(**uvicorns)
        self._most, self._timeout = most, timeout
        self._timer: asyncio.TimerHandle | None = None
        self._is_in_header = False
        self._is_refused = False
        self._framing = 0  # The bytes since the last of a body, or since the end of a message

    def _wait_for_client(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.loop.call_later(seconds, self._give_up)

    def _give_up(self) -> None:
        if self._is_in_header and not self._is_refused and not self.flow.write_paused:
            self._refuse(408, "the request took too long to arrive")
        else:
            self.transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        """To close with bytes unread would reset the connection, and could lose the response."""
        self._is_refused = True
        if self.cycle and not self.cycle.response_complete:
            if self.cycle.response_started:
                return self.transport.abort()
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        response = Refusal(status, message).response()
        lines = [f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}".encode()]
        lines += [b"%b: %b" % it for it in (*response.raw_headers, (b"connection", b"close"))]
        self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.write_eof()
        self._wait_for_client(_LINGER_SECONDS)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_client(self._timeout)
        if len(self.connections) > 2 * self._most:  # Saying no takes a connection too
            transport.abort()
        elif len(self.connections) > self._most:
            self._refuse(503, f"the server has its {self._most} connections")

    def connection_lost(self, exc: Exception | None) -> None:
        self._wait_for_client(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser keeps all of a header, so it gets no more at once than one may have."""
        while data and not self._is_refused:
            room = HEADER_BYTES - self._framing
            if room == 0:
                return self._refuse(431, f"the header is over {HEADER_BYTES} bytes")
            piece, data = data[:room], data[room:]
            self._framing += len(piece)
            super().data_received(piece)

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "not an HTTP request")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_header = True
        if not self.cycle or self.cycle.response_complete:
            self._wait_for_client(self._timeout)  # The time for which it was idle does not count

    def on_headers_complete(self) -> None:
        self._is_in_header, self._framing = False, 0
        if not self.flow.write_paused:
            self._wait_for_client(None)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._wait_for_client(self._timeout)
        super().on_response_complete()

    def shutdown(self) -> None:
        """A request that has begun to arrive is still answered."""
        if self._is_in_header and not self._is_refused:
            self.retire(within=self._timeout)
        else:
            super().shutdown()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wait_for_client(self._timeout)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._wait_for_client(self._timeout if self.cycle.response_complete else None)
