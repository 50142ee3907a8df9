"""OpenAI's API on as many machines as a Ray cluster has. Each replica is smalti-text's app.

    serve run ray_text:build model=chat=/shared/model replicas=2
    curl localhost:8000/v1/models

Every node needs smalti[text] and the model. Add `gpus=1` for a GPU in each replica, `token_file=`
for a token, and `allowed_host=` for the names by which other machines reach the cluster.
"""

from pathlib import Path

import ray
from ray import serve
from ray_serve import keep_ray_inside
from starlette.types import ASGIApp

from smalti.text import ModelOptions, ServerOptions, create_app


def build(arguments: dict[str, str]) -> object:
    known = {"model", "replicas", "gpus", "threads", "precision", "token_file", "allowed_host"}
    if arguments.keys() - known or "model" not in arguments:
        raise ValueError(f"give model=, and no argument but {', '.join(sorted(known))}")
    if not ray.is_initialized():  # `serve run` starts a cluster next, unless it finds one
        keep_ray_inside()
    gpus, threads = float(arguments.get("gpus", 0)), int(arguments.get("threads", 1))
    options = ModelOptions(
        device="cuda" if gpus else "cpu",
        precision=arguments.get("precision"),  # type: ignore[arg-type]
        threads=threads,
    )
    file = arguments.get("token_file")
    server = ServerOptions(
        token=Path(file).read_text("utf-8-sig").strip() if file else None,
        allowed_hosts=[name for name in arguments.get("allowed_host", "").split(",") if name],
    )

    def load() -> ASGIApp:
        """In each replica."""
        return create_app(arguments["model"].split(","), options, server)

    return serve.deployment(
        serve.ingress(load)(),
        name="text",
        num_replicas=int(arguments.get("replicas", 2)),
        # Ray's default of 5 would leave a replica's batches nearly empty.
        max_ongoing_requests=options.max_sequences,
        max_queued_requests=options.max_queue,
        ray_actor_options={"num_cpus": threads, "num_gpus": gpus},
    ).bind()
