"""A model on as many machines as a Ray cluster has, with replicas that replace one another.

    serve run ray_serve:build model=/shared/model.onnx replicas=2
    curl localhost:8000 -d '{"x": [[1, 2, 3, 4]]}'

Every node needs the smalti package and the model's path. Add `gpus=1` for a GPU in each replica.
"""

from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse

import smalti


@serve.deployment(max_ongoing_requests=16)
class Replica:
    def __init__(self, model: str, device: str, threads: int) -> None:
        self.session = smalti.InferenceSession(model, device=device, threads=threads)

    async def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        outputs = await run_in_threadpool(self.session.run, None, feed)
        ports = self.session.get_outputs()
        return {port.name: array.tolist() for port, array in zip(ports, outputs, strict=True)}


@serve.deployment(max_ongoing_requests=256, ray_actor_options={"num_cpus": 0})
class Ingress:
    """Ray fails the requests that a replica held when it died. A run can safely be repeated."""

    def __init__(self, replicas: Any) -> None:  # noqa: ANN401
        self.replicas = replicas

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            return JSONResponse(await self.run(dict(await request.json()), attempts=3))
        except (TypeError, ValueError) as error:  # Bad JSON, or smalti.InvalidInput
            return JSONResponse({"error": str(getattr(error, "cause", error))}, 400)

    async def run(self, feed: dict[str, Any], attempts: int) -> object:
        try:
            return await self.replicas.run.remote(feed)
        except RayActorError:
            if attempts == 1:
                raise
            return await self.run(feed, attempts - 1)


def build(arguments: dict[str, str]) -> object:
    gpus, threads = float(arguments.get("gpus", 0)), int(arguments.get("threads", 1))
    replicas = Replica.options(  # type: ignore[attr-defined]
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_cpus": threads, "num_gpus": gpus},
    ).bind(arguments["model"], "cuda" if gpus else "cpu", threads)
    return Ingress.bind(replicas)  # type: ignore[attr-defined]
