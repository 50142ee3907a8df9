"""Tokens to text as they come, at a cost that does not grow with the text."""

import codecs
import re
from collections.abc import Collection, Sequence

import llguidance

from smalti._errors import Unsupported
from smalti.text._models.tokenizer import Tokenizer


class Vocabulary:
    """The bytes of each of a model's `size` tokens, which may be more than the tokenizer has."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: list[int]) -> None:
        self.tokenizer = tokenizer
        size = max(size, tokenizer.size)
        try:
            self.guide = llguidance.LLTokenizer(tokenizer.source, size, stop_tokens or None)
        except ValueError as error:
            raise Unsupported(f"the tokenizer's tokens cannot be read as bytes: {error}") from None
        # llguidance reserves the byte 0xFF, which no UTF-8 has, and gives no bytes for its token.
        self.pieces = [
            self.guide.decode_bytes([token]) or tokenizer.decode([token]).encode()
            for token in range(tokenizer.size)
        ]
        self.pieces += [b""] * (size - tokenizer.size)


class Detokenizer:
    """Leaves out special tokens but for `shown`, and holds back the first bytes of a character.

    If the tokens start a text, and do not continue one, the first loses any space that the
    tokenizer put before it.
    """

    def __init__(
        self, vocabulary: Vocabulary, *, starts: bool, shown: Collection[int] = ()
    ) -> None:
        self._pieces = vocabulary.pieces
        self._tokenizer = vocabulary.tokenizer
        special = vocabulary.tokenizer.special
        self._hidden = special.difference(shown) if shown else special
        self._starts = starts
        self._held = b""

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._held + self._pieces[token]
        if self._starts:
            self._starts = False
            if data.startswith(b" ") and not self._tokenizer.decode([token]).startswith(" "):
                data = data[1:]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


class StopScanner:
    """Passes text on up to the first of some strings, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._starts = re.compile("|".join(re.escape(stop[0]) for stop in stops) or "(?!)")
        self._held = ""
        self.found = False

    def add(self, text: str) -> str:
        """Once a string is `found`, that and all later text are held."""
        text = self._held + text
        end = 0 if self.found else self._find_end(text)
        self._held = text[end:]
        return text[:end]

    def _find_end(self, text: str) -> int:
        end = len(text)
        for start in self._starts.finditer(text):
            rest = text[start.start() :]
            if any(map(rest.startswith, self._stops)):
                self.found = True
                return start.start()
            if any(stop.startswith(rest) for stop in self._stops):
                end = min(end, start.start())
        return end

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
