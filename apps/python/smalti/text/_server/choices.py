"""What is new in a choice, in the form of each endpoint."""

import secrets
import string
from collections.abc import Sequence
from typing import Any

from smalti.text._models.choice import Choice

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


def _call_id() -> str:
    """Nine letters and digits, which is all that some chat templates take back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _token_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # A part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_choice(choice: Choice, pieces: Sequence[bytes], *, streams: bool) -> Json | None:
    """None if a stream has nothing to tell."""
    text, scored = choice.take()
    if not (text or scored or choice.finish_reason):
        return None

    def entry(token: int | None, logprob: float | None) -> Json:
        assert token is not None and logprob is not None
        piece, logprob = pieces[token], max(logprob, _LEAST_LOGPROB)
        return {"token": _token_text(piece), "logprob": logprob, "bytes": list(piece)}

    message: Json = {"content": text} if streams else {"role": "assistant", "content": text}
    if choice.calls:
        message["content"] = text or None
        message["tool_calls"] = [
            {"id": _call_id(), "type": "function", "function": call._asdict()}
            | ({"index": index} if streams else {})
            for index, call in enumerate(choice.calls)
        ]
    logprobs = None
    if scored:
        content = [
            entry(it.token, it.logprob) | {"top_logprobs": [entry(*top) for top in it.top_logprobs]}
            for it, _ in scored
        ]
        logprobs = {"content": content, "refusal": None}
    return {
        "index": choice.index,
        "delta" if streams else "message": message,
        "logprobs": logprobs,
        "finish_reason": choice.finish_reason,
    }


def text_choice(choice: Choice, pieces: Sequence[bytes], *, streams: bool) -> Json | None:
    text, scored = choice.take()
    if not (text or scored or choice.finish_reason):
        return None
    logprobs: Json | None = None
    if scored:
        logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for event, offset in scored:
            assert event.token is not None and event.logprob is not None
            likeliest = [*event.top_logprobs, (event.token, event.logprob)]
            named = {_token_text(pieces[token]): max(it, _LEAST_LOGPROB) for token, it in likeliest}
            logprobs["tokens"].append(_token_text(pieces[event.token]))
            logprobs["token_logprobs"].append(max(event.logprob, _LEAST_LOGPROB))
            logprobs["top_logprobs"].append(named)
            logprobs["text_offset"].append(offset)
    reason = choice.finish_reason
    return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": reason}
