"""Text to tokens, in such a way that no text can spell a control token.

The control tokens are the special ones, and any other added token that the chat template writes.
Each has a second spelling, MARK and then its own, and only that one becomes the token. MARK is a
secret of this process, which a chat template puts in its own literals:

    "<|end|>"          the tokens of "<", "|", "end", "|" and ">"
    MARK + "<|end|>"   the control token

One call still encodes the whole text, so the tokens are the ones that the model was trained on.
"""

import json
import re
import secrets
from typing import NamedTuple

import tokenizers

from smalti._errors import InvalidInput
from smalti.text._models.folder import Folder, read_text

MARK = f"\ufdd0{secrets.randbits(128)}\ufdd1"  # Digits, since a template may change their case

_ROLES = "bos", "eos", "unk", "sep", "pad", "cls", "mask"
_CUT_TOKENS = 256  # More than cutting a word or a MARK in two can add to a text


class TooLong(InvalidInput):
    """A text has more tokens than the model takes."""


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]
    """Which text of a pair each token belongs to."""


class Tokenizer:
    def __init__(self, folder: Folder, template: str = "") -> None:
        path = folder.find("tokenizer.json")
        if not path:
            raise InvalidInput(f"{folder.name} has no tokenizer.json")
        self.source = read_text(path)
        try:
            inner = self._inner = tokenizers.Tokenizer.from_str(self.source)
        except Exception as error:  # The library raises no narrower type
            raise InvalidInput(f"{path} is not a tokenizer: {error}") from None
        inner.no_padding()
        inner.no_truncation()
        vocabulary = inner.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self._longest = max(map(len, vocabulary))

        config = folder.settings("special_tokens_map.json") | folder.settings(
            "tokenizer_config.json"
        )
        named = {f"{role}_token": config.get(f"{role}_token") for role in _ROLES}
        self.named: dict[str, str] = {
            name: it["content"] if isinstance(it, dict) else it for name, it in named.items() if it
        }
        """Such as `eos_token`."""

        added = inner.get_added_tokens_decoder()
        self.added: set[int] = set(added)
        self.special = {
            id for id, it in added.items() if it.special or it.content in self.named.values()
        }
        """The tokens that are left out of a model's text."""
        controls = {
            id: it
            for id, it in added.items()
            if id in self.special or (it.content in template and re.search(r"[^\w\s]", it.content))
        }
        self.controls: dict[str, int] = {it.content: id for id, it in controls.items()}
        longest_first = sorted(self.controls, key=len, reverse=True)
        self.control_pattern = "|".join(map(re.escape, longest_first)) or "(?!)"

        inner.add_special_tokens([it.content for it in controls.values() if not it.special])
        inner.encode_special_tokens = True  # As plain text
        inner.add_tokens(
            [
                tokenizers.AddedToken(
                    MARK + it.content, lstrip=it.lstrip, rstrip=it.rstrip, normalized=False
                )
                for it in controls.values()
            ]
        )
        self._replacements = {
            inner.token_to_id(MARK + it): [id] for it, id in self.controls.items()
        }
        # A vocabulary may hold a control token as an ordinary piece too, which text could reach.
        model = json.loads(self.source)["model"]
        unknown = model.get("unk_id", vocabulary.get(model.get("unk_token")))
        for text, id in self.controls.items():
            if id != unknown and inner.model.token_to_id(text) == id:
                pieces = (it.id for letter in text for it in inner.model.tokenize(letter))
                self._replacements[id] = [piece for piece in pieces if piece != id]

    def mark(self, text: str) -> str:
        """Makes the control tokens in a trusted text count as such."""
        return re.sub(self.control_pattern, lambda found: MARK + found[0], text)

    def encode(self, text: str, pair: str | None = None, *, framed: bool, most: int) -> Encoded:
        """If `framed`, with the tokens that the model wants around a text. It releases the GIL."""
        for it in text, pair or "":
            self._refuse_early(it, most)
        (encoding,) = self._inner.encode_batch_fast(
            [text if pair is None else (text, pair)], add_special_tokens=framed
        )
        encoded = Encoded([], [])
        for id, kind, is_frame in zip(
            encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True
        ):
            for token in (id,) if is_frame else self._replacements.get(id, (id,)):
                encoded.ids.append(token)
                encoded.types.append(kind)
        self.check(encoded.ids, most)
        return encoded

    def _refuse_early(self, text: str, most: int) -> None:
        """Encoding takes far more time and memory than the text does, so try its start first."""
        letters = len(text) - text.count(MARK) * len(MARK)
        is_over = letters > most * self._longest
        size = 8 * (most + _CUT_TOKENS)
        while size < len(text) and not is_over:
            is_over = len(self._inner.encode_batch_fast([text[:size]])[0]) > most + _CUT_TOKENS
            size *= 2
        if is_over:
            raise TooLong(f"the text has {letters} characters, and the model takes {most} tokens")

    def check(self, ids: list[int], most: int) -> None:
        if not ids:
            raise InvalidInput("the text has no tokens")
        if len(ids) > most:
            raise TooLong(f"the text has {len(ids)} tokens, and the model takes {most}")
        if min(ids) < 0 or max(ids) >= self.size:
            raise InvalidInput(f"a token is outside the vocabulary of {self.size}")

    def decode(self, ids: list[int]) -> str:
        text: str = self._inner.decode(ids, skip_special_tokens=False)
        return text
