"""A model on as many machines as a Ray cluster has, with replicas that replace one another.

    serve run ray_serve:build model=/shared/model.onnx replicas=2
    curl localhost:8000 -d '{"x": [[1, 2, 3, 4]]}'

Every node needs the smalti package and the model's path. Add `gpus=1` for a GPU in each replica.
"""

import os
from pathlib import Path
from typing import Any

import ray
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


def keep_ray_inside() -> None:
    """Keeps a cluster that this process goes on to start from contacting anything outside it.

    Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless it
    finds the file that its cluster launcher leaves. So this leaves one that says nothing.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    launch_record = Path.home() / "ray_bootstrap_config.yaml"
    if not launch_record.exists():
        launch_record.write_text("{}\n")


def build(arguments: dict[str, str]) -> object:
    if not ray.is_initialized():  # `serve run` starts a cluster next, unless it finds one
        keep_ray_inside()
    gpus, threads = float(arguments.get("gpus", 0)), int(arguments.get("threads", 1))
    replicas = Replica.options(  # type: ignore[attr-defined]
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_cpus": threads, "num_gpus": gpus},
    ).bind(arguments["model"], "cuda" if gpus else "cpu", threads)
    return Ingress.bind(replicas)  # type: ignore[attr-defined]
