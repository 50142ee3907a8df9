"""The answers of decoders: /v1/chat/completions and /v1/completions."""

import asyncio
import secrets
import time
from collections.abc import Callable

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from smalti.text._models.choice import Choice
from smalti.text._models.decoder import Decoder
from smalti.text._models.generation import Generation
from smalti.text._server.choices import Json, chat_choice, text_choice
from smalti.text._server.completion_requests import ChatRequest, CompletionRequest

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back
]


class Completion:
    """An ASGI app that answers one request. `observe` is told the seconds to its first token."""

    def __init__(
        self,
        model: Decoder,
        request: ChatRequest | CompletionRequest,
        observe: Callable[[float], None],
    ) -> None:
        self._model, self._request, self._observe = model, request, observe
        self._is_chat = isinstance(request, ChatRequest)
        self._spell = chat_choice if self._is_chat else text_choice
        chat = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }
        self._prompt_tokens = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model, request, arrival = self._model, self._request, time.monotonic()
        prompts, wishes = await asyncio.to_thread(request.prepare, model)
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        repeated = [prompt for prompt in prompts for _ in range(request.n)]
        with model.generate(repeated, wishes, streams=request.stream) as generation:
            # A failure before the first news still gets its own status.
            news = await anext(generation)
            self._observe((generation.first_token_time or arrival) - arrival)
            if request.stream:
                # In a task of its own, a token does not resume every caller's frame.
                return await asyncio.create_task(self._stream(generation, news, send))
            async for _ in generation:
                pass
        pieces = model.vocabulary.pieces
        choices = [self._spell(it, pieces, streams=False) for it in generation.choices.values()]
        answer = self._head | {"choices": choices, "usage": self._usage(generation)}
        await Response(to_json(answer), media_type="application/json")(scope, receive, send)

    def _usage(self, generation: Generation) -> Json:
        made = sum(choice.tokens for choice in generation.choices.values())
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": made}
        return counts | {"total_tokens": self._prompt_tokens + made}

    async def _stream(self, generation: Generation, news: list[Choice], send: Send) -> None:
        """Each write has all that has come since the last, so a busy server makes fewer."""
        options = self._request.stream_options
        has_usage = options and options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})
        start = b'data: %b,"choices":[' % to_json(head)[:-1]
        spell, pieces = self._spell, self._model.vocabulary.pieces

        def event(choice: Json | None) -> bytes:
            return b"%b%b]}\n\n" % (start, to_json(choice)) if choice else b""

        def events(choices: list[Choice]) -> bytes:
            return b"".join([event(spell(choice, pieces, streams=True)) for choice in choices])

        role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        indices = range(len(generation.choices) if self._is_chat else 0)
        body = b"".join(event({"index": index, **role}) for index in indices) + events(news)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": body, "more_body": True})
        async for choices in generation:
            if body := events(choices):
                await send({"type": "http.response.body", "body": body, "more_body": True})
        last = self._head | {"choices": [], "usage": self._usage(generation)}
        body = b"data: %b\n\n" % to_json(last) if has_usage else b""
        await send({"type": "http.response.body", "body": body + b"data: [DONE]\n\n"})
