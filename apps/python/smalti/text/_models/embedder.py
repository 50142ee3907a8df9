"""Embeddings, with the pooling that a model's Sentence Transformers files give."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smalti._errors import InvalidInput, Unsupported
from smalti.text._models.encoder import Encoder, Floats
from smalti.text._models.folder import Folder
from smalti.text._models.options import ModelOptions
from smalti.text._models.tokenizer import Encoded

_POOLINGS: dict[str, Callable[[Floats, int], Floats]] = {
    "mean": lambda states, length: states[:length].mean(0),
    "cls": lambda states, _: states[0],
    "last": lambda states, length: states[length - 1],
    "max": lambda states, length: states[:length].max(0),
}
_SPELLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last", "max_tokens": "max"}
_POOLED_OUTPUT = "sentence_embedding"


def _pooling_of(folder: Folder, modules: dict[str, dict[str, Any]]) -> str:
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise Unsupported(
            f"{folder.name} needs the module {min(others)}, which its ONNX file lacks. Export it "
            "with optimum-cli, where sentence-transformers is installed."
        )
    path = modules.get("Pooling", {}).get("path")
    config = folder.settings(f"{path}/config.json") if path else {}
    flags = [name for name, it in config.items() if name.startswith("pooling_mode_") and it]
    modes = config.get("pooling_mode") or [name.removeprefix("pooling_mode_") for name in flags]
    if not modes:
        raise InvalidInput(f"{folder.name} does not say how to pool its tokens: give --pooling")
    mode = modes if isinstance(modes, str) else "+".join(modes)
    mode = _SPELLINGS.get(mode, mode)
    if mode not in _POOLINGS:
        raise Unsupported(f"{folder.name} pools by {mode}, and not by {', '.join(_POOLINGS)}")
    if _prefix_of(folder) and not config.get("include_prompt", True):
        raise Unsupported(f"{folder.name} pools with include_prompt false")
    return mode


def _prefix_of(folder: Folder) -> str:
    config = folder.settings("config_sentence_transformers.json")
    return str((config.get("prompts") or {}).get(config.get("default_prompt_name"), ""))


class Embedder(Encoder):
    def __init__(self, folder: Folder, options: ModelOptions) -> None:
        super().__init__(folder, options)
        modules = {it.get("type", "").rpartition(".")[2]: it for it in folder.modules()}
        self._prefix = self.tokenizer.mark(_prefix_of(folder))
        self._is_lower_case = folder.settings("sentence_bert_config.json").get("do_lower_case")
        self._is_normalised = not modules or "Normalize" in modules
        if _POOLED_OUTPUT in self.outputs and not options.pooling:
            self.read(_POOLED_OUTPUT, lambda row, _: row)
            return
        pooling = options.pooling or _pooling_of(folder, modules)
        states = [it for it, shape in self.outputs.items() if len(shape) == 3 and it != "logits"]
        if not states:
            raise Unsupported(f"{folder.onnx} has no output of hidden states, to pool")
        self.read(states[0], _POOLINGS[pooling])

    def _encode(self, text: str | list[int]) -> Encoded:
        if isinstance(text, list):
            self.tokenizer.check(text, self.context_length)
            return Encoded(text, [0] * len(text))
        text = self._prefix + (text.lower() if self._is_lower_case else text)
        return self.tokenizer.encode(text, framed=True, most=self.context_length)

    async def embed(
        self, texts: Sequence[str | list[int]], dimensions: int | None = None
    ) -> tuple[Floats, int]:
        """A row for each text, and the number of tokens in them all."""
        encoded = await asyncio.to_thread(lambda: [self._encode(text) for text in texts])
        rows = np.stack(await self.run(encoded))
        if dimensions and dimensions > rows.shape[1]:
            raise InvalidInput(f"dimensions is {dimensions}, and the model has {rows.shape[1]}")
        rows = rows[:, :dimensions]
        if self._is_normalised:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows, sum(len(it.ids) for it in encoded)
