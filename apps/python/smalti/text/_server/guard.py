"""ASGI middleware that bounds what a request may cost, and answers every failure."""

import asyncio
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from smalti.text._server.access import screen
from smalti.text._server.metrics import Metrics
from smalti.text._server.refusal import Refusal, refusal_of
from smalti.text._server.settings import SLOWEST_BYTES_PER_SECOND, ServerOptions


class Guard:
    """The app finds the whole body in scope["body"], and is cancelled if its client leaves."""

    def __init__(
        self, app: ASGIApp, options: ServerOptions, metrics: Metrics, open_paths: Collection[str]
    ) -> None:
        self._app, self._options, self._metrics = app, options, metrics
        self._open_paths = open_paths
        self._held = 0
        metrics.held_bytes.set_function(lambda: self._held)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started = False

        async def send_noting(message: Message) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                self._metrics.responses.labels(message["status"]).inc()
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
            await send(message)

        body = bytearray()
        try:
            headers = Headers(scope=scope)
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            screen(scope["method"], headers, self._options, is_open=path in self._open_paths)
            await self._read(headers, receive, body)
            # With "app" there, Starlette's router raises its errors and does not answer them.
            await self._run({**scope, "app": self, "body": body}, receive, send_noting)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = refusal_of(error).response()
            if has_started:  # Only a stream of events fails after its start
                event = b"data: %b\n\n" % bytes(response.body)
                await send({"type": "http.response.body", "body": event})
            else:
                await response(scope, receive, send_noting)
        finally:
            self._held -= len(body)

    async def _read(self, headers: Headers, receive: Receive, body: bytearray) -> None:
        options = self._options
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "the body may not be compressed")
        self._check_size(int(headers.get("content-length", 0)))
        deadline = asyncio.get_running_loop().time() + options.client_timeout
        while True:
            try:
                async with asyncio.timeout_at(deadline + len(body) / SLOWEST_BYTES_PER_SECOND):
                    message = await receive()
            except TimeoutError:
                late = "the request took too long to arrive"
                raise Refusal(408, late, headers={"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            piece = message.get("body", b"")
            self._check_size(len(body) + len(piece))
            if piece and self._held + len(piece) > options.max_memory:
                raise Refusal(503, f"other requests hold the server's {options.max_memory} bytes")
            body += piece
            self._held += len(piece)
            if not message.get("more_body"):
                return

    def _check_size(self, size: int) -> None:
        if size > (most := min(self._options.max_body, self._options.max_memory)):
            raise Refusal(413, f"the body is over {most} bytes")

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = self._options.request_timeout
        work = asyncio.ensure_future(self._app(scope, receive, send))
        departure = asyncio.ensure_future(receive())  # After the body, only a disconnect comes
        try:
            done, _ = await asyncio.wait(
                [work, departure], timeout=limit, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            work.cancel()
            departure.cancel()
        if work in done:
            return work.result()
        await asyncio.gather(work, return_exceptions=True)
        if done:
            raise ClientDisconnect
        raise Refusal(504, f"the request was not done within its {limit:g} s")
