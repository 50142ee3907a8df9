"""The sequences of one request, while they run."""

import asyncio
import time
from typing import Self

from smalti._errors import Error
from smalti._generation import TokenEvent
from smalti.text._models.choice import Choice
from smalti.text._models.dispatcher import Dispatcher


class Generation:
    """Iterating gives the choices that have news, or without `streams` those that have finished.

    Leaving its `with` block cancels whatever still runs.
    """

    def __init__(self, dispatcher: Dispatcher, *, streams: bool) -> None:
        self.choices: dict[int, Choice] = {}
        """By the generator's request."""
        self.first_token_time: float | None = None
        """By time.monotonic."""
        self._dispatcher, self._streams = dispatcher, streams
        self._news: dict[Choice, None] = {}
        self._finished = 0
        self._failure: BaseException | None = None
        self._wake: asyncio.Future[None] | None = None

    def on_event(self, event: TokenEvent) -> None:
        if event.token is None:
            return self.on_failure(Error(event.error or "the generator has been closed"))
        if self.first_token_time is None:
            self.first_token_time = time.monotonic()
        choice = self.choices[event.request]
        choice.add(event)
        if choice.finish_reason:
            self._finished += 1
            if not event.finish_reason:  # At a stop string
                self._dispatcher.drop(event.request)
        elif not self._streams:
            return
        self._news[choice] = None
        self._notify()

    def on_failure(self, error: BaseException) -> None:
        self._failure = error
        self._notify()

    def _notify(self) -> None:
        if self._wake and not self._wake.done():
            self._wake.set_result(None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Choice]:
        while not (self._news or self._failure):
            if self._finished == len(self.choices):
                raise StopAsyncIteration
            self._wake = asyncio.get_running_loop().create_future()
            await self._wake
        if self._failure:
            raise self._failure
        news, self._news = self._news, {}
        return list(news)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        for request in self.choices:
            self._dispatcher.drop(request)
