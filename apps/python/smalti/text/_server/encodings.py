"""The answers of encoders: /v1/embeddings and /v1/rerank."""

import asyncio
import base64

from starlette.responses import JSONResponse, Response

from smalti.text._models.embedder import Embedder
from smalti.text._models.encoder import Floats
from smalti.text._models.reranker import Reranker
from smalti.text._server.requests import EmbeddingRequest, RerankRequest


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


async def embed(model: Embedder, request: EmbeddingRequest) -> Response:
    rows, tokens = await model.embed(request.input, request.dimensions)

    def spell(row: Floats) -> object:
        is_binary = request.encoding_format == "base64"
        return base64.b64encode(row.astype("<f4").tobytes()).decode() if is_binary else row.tolist()

    def respond() -> Response:
        data = [
            {"object": "embedding", "index": index, "embedding": spell(row)}
            for index, row in enumerate(rows)
        ]
        answer = {"object": "list", "model": request.model, "data": data, "usage": _usage(tokens)}
        return JSONResponse(answer)

    return await asyncio.to_thread(respond)


async def rerank(model: Reranker, request: RerankRequest) -> Response:
    scores, tokens = await model.score(request.query, request.documents)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": request.documents[index]}} if request.return_documents else {})
        for index in sorted(range(len(scores)), key=lambda it: -scores[it])[: request.top_n]
    ]
    return JSONResponse({"model": request.model, "results": results, "usage": _usage(tokens)})
