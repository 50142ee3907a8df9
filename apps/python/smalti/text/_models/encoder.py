"""An encoder that runs the texts of all its callers in padded batches."""

import asyncio
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from smalti._errors import Unsupported
from smalti._session import InferenceSession
from smalti.text._models.folder import Folder
from smalti.text._models.options import DEFAULT_MOST_TOKENS, ModelOptions
from smalti.text._models.tokenizer import Encoded, Tokenizer

Floats = NDArray[np.float32]
_Job = tuple[Encoded, asyncio.Future[Floats]]

_INPUTS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
_MOST_ROWS = 64
_MOST_TOKENS = 8192  # In a batch: this bounds its memory, and how long the next one waits


class Encoder:
    def __init__(self, folder: Folder, options: ModelOptions) -> None:
        if folder.engine:
            raise Unsupported(f"{folder.name}: only a decoder is served from a saved engine")
        self.tokenizer = Tokenizer(folder)
        lengths = [
            options.context_length,
            folder.declared_length(),
            folder.settings("tokenizer_config.json").get("model_max_length"),
            folder.settings("sentence_bert_config.json").get("max_seq_length"),
        ]
        self.context_length = int(min([*filter(None, lengths), DEFAULT_MOST_TOKENS]))
        self._session = InferenceSession(
            folder.onnx,
            device=options.device,
            precision=options.precision,
            threads=options.threads,
            compile_in_background=not options.deterministic,
        )
        self.device, self.device_failure = self._session.device, self._session.device_failure
        self.outputs = {port.name: port.shape for port in self._session.get_outputs()}
        self._inputs = {port.name: port for port in self._session.get_inputs()}
        for name, port in self._inputs.items():
            if name not in _INPUTS or len(port.shape) != 2 or isinstance(port.shape[1], int):
                raise Unsupported(
                    f'{folder.onnx} has the input "{name}" of shape {port.shape}. An encoder may '
                    f"have {', '.join(_INPUTS)}, of shape [batch, length] for any length."
                )
        is_batched = all(port.shape[0] != 1 for port in self._inputs.values())
        self._most_rows = _MOST_ROWS if is_batched and not options.deterministic else 1
        self._queues: dict[int, deque[_Job]] = {}
        self._worker: asyncio.Task[None] | None = None
        self._output = ""
        self._reduce: Callable[[Floats, int], Floats] = lambda row, _: row

    def read(self, output: str, reduce: Callable[[Floats, int], Floats]) -> None:
        """A text's result is `reduce` of its row of that output, and of its number of tokens."""
        self._output, self._reduce = output, reduce

    async def run(self, texts: list[Encoded]) -> list[Floats]:
        loop = asyncio.get_running_loop()
        jobs: list[_Job] = [(text, loop.create_future()) for text in texts]
        for job in jobs:
            self._queues.setdefault(self._length_class(len(job[0].ids)), deque()).append(job)
        if not self._worker or self._worker.done():
            self._worker = loop.create_task(self._work())
        return await asyncio.gather(*(result for _, result in jobs))

    def _length_class(self, length: int) -> int:
        """Texts share a batch if padding at most doubles them. Without a mask there is none."""
        if "attention_mask" not in self._inputs:
            return length
        return max(16, 1 << (length - 1).bit_length())

    async def _work(self) -> None:
        while self._queues:
            if not (batch := self._next_batch()):
                continue
            run = asyncio.to_thread(self._run_batch, [text for text, _ in batch])
            (rows,) = await asyncio.gather(run, return_exceptions=True)
            for index, (_, result) in enumerate(batch):
                if result.cancelled():
                    continue
                if isinstance(rows, BaseException):
                    result.set_exception(rows)
                else:
                    result.set_result(rows[index])

    def _next_batch(self) -> list[_Job]:
        """The classes of length take turns."""
        length = next(iter(self._queues))
        queue = self._queues.pop(length)
        rows = min(self._most_rows, max(1, _MOST_TOKENS // length))
        batch: list[_Job] = []
        while queue and len(batch) < rows:
            if not (job := queue.popleft())[1].cancelled():
                batch.append(job)
        if queue:
            self._queues[length] = queue
        return batch

    def _run_batch(self, texts: list[Encoded]) -> list[Floats]:
        shape = len(texts), max(len(text.ids) for text in texts)
        feed = {name: np.zeros(shape, np.int64) for name in _INPUTS}
        for row, text in enumerate(texts):
            place = row, slice(len(text.ids))
            feed["input_ids"][place] = text.ids
            feed["attention_mask"][place] = 1
            feed["token_type_ids"][place] = text.types
            feed["position_ids"][place] = range(len(text.ids))
        typed = {
            name: feed[name].astype(np.int32) if port.type == "tensor(int32)" else feed[name]
            for name, port in self._inputs.items()
        }
        (output,) = self._session.run([self._output], typed)
        rows = zip(output.astype(np.float32, copy=False), texts, strict=True)
        return [self._reduce(row, len(text.ids)).copy() for row, text in rows]
