"""A cross-encoder, which scores how well a document answers a query."""

import asyncio

import numpy as np

from smalti._errors import Unsupported
from smalti.text._models.encoder import Encoder
from smalti.text._models.folder import Folder
from smalti.text._models.options import ModelOptions
from smalti.text._models.tokenizer import Encoded


class Reranker(Encoder):
    def __init__(self, folder: Folder, options: ModelOptions) -> None:
        super().__init__(folder, options)
        output, shape = next(iter(self.outputs.items()))
        if shape[1:] != [1]:
            raise Unsupported(
                f'{folder.onnx} gives "{output}" of shape {shape}, and a reranker gives [batch, 1]'
            )
        self.read(output, lambda row, _: row)

    async def score(self, query: str, documents: list[str]) -> tuple[list[float], int]:
        """The sigmoid of each document's logit, and the number of tokens in all the pairs."""

        def encode(document: str) -> Encoded:
            return self.tokenizer.encode(query, document, framed=True, most=self.context_length)

        encoded = await asyncio.to_thread(lambda: list(map(encode, documents)))
        logits = np.concatenate(await self.run(encoded), dtype=np.float64)
        return np.exp(-np.logaddexp(0, -logits)).tolist(), sum(len(it.ids) for it in encoded)
