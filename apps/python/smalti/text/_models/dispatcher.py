"""A Generator on an event loop: one thread takes the events of all requests at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import llguidance

from smalti._generation import Generator, TokenEvent
from smalti.text._models.grammar import check_matcher

_EXIT_SECONDS = 0.5  # The longest that the waiting thread keeps the process from ending


@dataclass(slots=True)
class Listener:
    on_event: Callable[[TokenEvent], None]
    on_failure: Callable[[BaseException], None]
    matcher: llguidance.LLMatcher | None
    """The grammar of a masked request."""


class Dispatcher:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._listeners: dict[int, Listener] = {}
        self._pump: asyncio.Task[None] | None = None
        self._waiter = ThreadPoolExecutor(1, "smalti-events")
        self._maskers = ThreadPoolExecutor(thread_name_prefix="smalti-masks")

    def listen(self, request: int, listener: Listener) -> None:
        """Call it after `submit`, before the loop runs again."""
        self._listeners[request] = listener
        if listener.matcher:
            self._mask(request, listener, None)
        if not self._pump or self._pump.done():
            self._pump = asyncio.create_task(self._deliver())

    def drop(self, request: int) -> None:
        """Frees its pages. Its listener hears no more."""
        if self._listeners.pop(request, None):
            self._generator.cancel(request)

    async def _deliver(self) -> None:
        """Events pile up in the generator while the loop is busy, so load makes each cheaper."""
        loop = asyncio.get_running_loop()
        listeners, wait = self._listeners, self._generator.wait
        try:
            while listeners:
                for event in await loop.run_in_executor(self._waiter, wait, _EXIT_SECONDS):
                    if not (listener := listeners.get(event.request)):
                        continue
                    listener.on_event(event)
                    if event.finish_reason:
                        listeners.pop(event.request, None)
                    elif listener.matcher:
                        self._mask(event.request, listener, event.token)
        except Exception as error:
            for request, listener in list(listeners.items()):
                self.drop(request)
                listener.on_failure(error)

    def _mask(self, request: int, listener: Listener, token: int | None) -> None:
        def advance(matcher: llguidance.LLMatcher) -> None:
            if token is not None:
                matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            check_matcher(matcher)
            self._generator.set_mask(request, mask)

        def check(done: asyncio.Future[None]) -> None:
            if (error := done.exception()) and request in self._listeners:
                self.drop(request)
                listener.on_failure(error)

        assert listener.matcher
        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._maskers, advance, listener.matcher).add_done_callback(check)
