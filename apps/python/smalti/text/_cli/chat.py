"""A conversation on the terminal: each line of the input is a message."""

import asyncio
import dataclasses
import importlib
import re
import sys
from collections.abc import Iterator

from smalti._errors import InvalidInput
from smalti.text._models.choice import Prompt, Wishes
from smalti.text._models.decoder import Decoder
from smalti.text._models.template import Message
from smalti.text._server.refusal import log

# A model could otherwise send commands to the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        importlib.import_module("readline")  # Gives `input` editing and a history
        log.info("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves")
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    while True:
        try:
            line = input("> " if is_typed else "").removeprefix("\ufeff").rstrip("\r")
        except EOFError:
            return print(end="\n" * is_typed)
        if line.strip():
            yield line


async def _print_reply(model: Decoder, prompt: Prompt, wishes: Wishes, reply: list[str]) -> None:
    room = max(1, model.context_length - len(prompt.tokens))
    wishes = dataclasses.replace(wishes, max_tokens=min(wishes.max_tokens or room, room))
    with model.generate([prompt], wishes, streams=True) as generation:
        async for (choice,) in generation:
            reply.append(choice.take()[0])
            print(_CONTROL_CHARACTERS.sub("", reply[-1]), end="", flush=True)


def chat(model: Decoder, wishes: Wishes, system: str | None) -> None:
    if not model.can_chat:
        if system:
            raise InvalidInput("--system needs a chat template, and the model has none")
        log.info("the model has no chat template, so it continues each line as plain text")
    start: list[Message] = [{"role": "system", "content": system}] if system else []
    history = start
    with asyncio.Runner() as runner:
        for line in _lines():
            if line.strip() == "/clear":
                history = start
                continue
            asked = [*history, {"role": "user", "content": line}]
            reply: list[str] = []
            try:
                prompt = model.chat_prompt(asked) if model.can_chat else model.text_prompt(line)
                runner.run(_print_reply(model, prompt, wishes, reply))
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
            except InvalidInput as error:
                if not sys.stdin.isatty():
                    raise
                log.error("%s; /clear starts afresh", error)
                continue
            print(flush=True)
            history = [*asked, {"role": "assistant", "content": "".join(reply)}]
