"""The paths of the API."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import prometheus_client
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from smalti.text._models.decoder import Decoder
from smalti.text._models.embedder import Embedder
from smalti.text._models.load import Model, load_models
from smalti.text._models.options import ModelOptions
from smalti.text._models.reranker import Reranker
from smalti.text._server import encodings
from smalti.text._server.completion_requests import ChatRequest, CompletionRequest
from smalti.text._server.completions import Completion
from smalti.text._server.guard import Guard
from smalti.text._server.metrics import Metrics
from smalti.text._server.refusal import Refusal, log
from smalti.text._server.requests import EmbeddingRequest, ModelRequest, RerankRequest
from smalti.text._server.settings import ServerOptions

_Request = TypeVar("_Request", bound=ModelRequest)
_Model = TypeVar("_Model", bound=Model)

_PATHS = {
    Decoder: "/v1/chat/completions and /v1/completions",
    Embedder: "/v1/embeddings",
    Reranker: "/v1/rerank",
}


class _Api:
    def __init__(self, models: Mapping[str, Model], options: ModelOptions) -> None:
        self._models, self._options = models, options
        self._started = int(time.time())
        self._active = dict.fromkeys(models, 0)
        generators = {name: it.generator for name, it in models.items() if isinstance(it, Decoder)}
        self.metrics = Metrics(self._active, generators)
        self.routes = [
            Route("/health", self._health),
            Route("/metrics", self._report),
            Route("/v1/models", self._list),
            Route("/v1/models/{name:path}", self._retrieve),
            self._post("/v1/chat/completions", ChatRequest, Decoder, self._complete),
            self._post("/v1/completions", CompletionRequest, Decoder, self._complete),
            self._post("/v1/embeddings", EmbeddingRequest, Embedder, encodings.embed),
            self._post("/v1/rerank", RerankRequest, Reranker, encodings.rerank),
        ]

    def _find(self, name: str) -> Model:
        if name not in self._models:
            message = f'there is no model "{name:.200}"; there is {", ".join(self._models)}'
            raise Refusal(404, message, param="model", code="model_not_found")
        return self._models[name]

    def _describe(self, name: str) -> dict[str, Any]:
        about = {"id": name, "object": "model", "created": self._started, "owned_by": "smalti"}
        return about | {"max_model_len": self._find(name).context_length}

    async def _health(self, _: Request) -> Response:
        for model in self._models.values():
            if failure := model.device_failure():
                raise Refusal(503, f"{model.device} has failed: {failure}")
        return JSONResponse({"ready": True})

    async def _report(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def _list(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._describe, self._models))})

    async def _retrieve(self, request: Request) -> Response:
        return JSONResponse(self._describe(request.path_params["name"]))

    async def _complete(self, model: Decoder, request: ChatRequest | CompletionRequest) -> ASGIApp:
        return Completion(model, request, self.metrics.first_token.labels(request.model).observe)

    def _post(
        self,
        path: str,
        form: type[_Request],
        kind: type[_Model],
        answer: Callable[[_Model, _Request], Awaitable[ASGIApp]],
    ) -> Route:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            arrival = time.monotonic()
            request = form.parse(scope["body"])
            model = self._find(request.model)
            if not isinstance(model, kind):
                message = f'the model "{request.model}" answers at {_PATHS[type(model)]}'
                raise Refusal(400, message, param="model")
            queue = self._options.max_queue
            running = model.most_running if isinstance(model, Decoder) else 0
            if self._active[request.model] >= running + queue:
                raise Refusal(429, f"{queue} requests already wait for this model")
            self._active[request.model] += 1
            try:
                await (await answer(model, request))(scope, receive, send)
            finally:
                self._active[request.model] -= 1
            self.metrics.latency.labels(request.model).observe(time.monotonic() - arrival)

        async def endpoint(_: Request) -> ASGIApp:
            return serve

        return Route(path, endpoint, methods=["POST"])

    async def not_found(self, scope: Scope, receive: Receive, send: Send) -> None:
        paths = ", ".join(route.path_format for route in self.routes)
        raise Refusal(404, f"there is no such path; there is {paths}")


def create_app(
    models: Iterable[str], options: ModelOptions | None = None, server: ServerOptions | None = None
) -> ASGIApp:
    """Loads the models, each given as to `smalti-text serve`, into an app for any ASGI server."""
    if isinstance(models, str):
        raise TypeError("models is a list, and not one string")
    options = options or ModelOptions()
    loaded = load_models(models, options)
    for name, model in loaded.items():
        about = _PATHS[type(model)], model.device, model.context_length
        log.info("%s: at %s, on %s, for up to %d tokens", name, *about)
        if isinstance(model, Decoder) and model.engine:
            log.info("%s: from the saved engine %s", name, model.engine)
    api = _Api(loaded, options)
    router = Router(api.routes, redirect_slashes=False, default=api.not_found)
    return Guard(router, server or ServerOptions(), api.metrics, open_paths={"/health"})
