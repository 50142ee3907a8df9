"""Smalti's side of llama_cpp.py, in a process that imports nothing else.

python llama_cpp_worker.py MODEL < job.json > result.json
"""

import json
import random
import sys
import time

import smalti

GREEDY = smalti.Sampling(temperature=0)


def seconds_of(generator: smalti.Generator, prompts: list[list[int]], output: int) -> list[float]:
    """Until every request has its first token, and from then until each has `output` more."""
    start = prefilled = time.perf_counter()
    running = {generator.submit(it, GREEDY, max_tokens=output + 1) for it in prompts}
    prefilling = set(running)
    while running:
        for event in generator.wait():
            if event.error:
                raise RuntimeError(event.error)
            if event.request in prefilling:
                prefilling.remove(event.request)
                prefilled = time.perf_counter()
            if event.finish_reason:
                running.remove(event.request)
    return [prefilled - start, time.perf_counter() - prefilled]


def main() -> None:
    job = json.load(sys.stdin)
    draw = random.Random(0)
    start = time.perf_counter()
    with smalti.Generator(
        sys.argv[1], device="cpu", threads=job["threads"], context_length=job["context"],
        cache_tokens=job["context"],
    ) as generator:  # fmt: skip
        result: dict[str, object] = {"load": time.perf_counter() - start}
        if "checked" in job:
            generator.submit(job["checked"], GREEDY, max_tokens=1, logprobs=20)
            result["likeliest"] = generator.wait()[0].top_logprobs
        clients, prompt, output = job["workload"]
        prompts = [draw.choices(range(job["vocabulary"]), k=prompt) for _ in range(clients)]
        result["seconds"] = seconds_of(generator, prompts, output)
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main()
