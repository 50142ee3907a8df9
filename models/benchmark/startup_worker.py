"""One engine's side of startup.py, in a process that has imported nothing but NumPy.

python startup_worker.py ENGINE MODEL REQUESTS.pickle RESULTS.pickle THREADS PAST
"""

import importlib
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, Any]


def open_model(
    engine: str, model: str, threads: int, past: str
) -> Callable[[list[Feed]], list[Any]]:
    """Gives a function that answers a request: several runs of a decoder, or one of another model.

    Only a request's first run has the empty KV cache. Smalti keeps that as a state.
    """
    library = importlib.import_module(engine)
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    keeps = engine == "smalti" and past
    extra = {"state": {f"{past}.*": "present.*"}} if keeps else {}
    session = library.InferenceSession(model, options, ["CPUExecutionProvider"], **extra)

    def answer(request: list[Feed]) -> list[Any]:
        if len(request) == 1:
            return list(session.run(None, request[0]))
        cache = {name: it for name, it in request[0].items() if name.startswith(past)}
        if keeps:
            session.reset_states()
        for feed in request:
            own = {name: it for name, it in feed.items() if name not in cache}
            logits, *presents = session.run(None, own if keeps else own | cache)
            names = [it.name.replace("present", past) for it in session.get_outputs()[1:]]
            cache |= zip(names, presents, strict=True)
        return [logits]

    return answer


def main() -> None:
    engine, model, given, wanted, threads, past = sys.argv[1:]
    requests = pickle.loads(Path(given).read_bytes())
    start = time.perf_counter()
    answer = open_model(engine, model, int(threads), past)
    first = answer(requests[0])
    seconds = [[time.perf_counter() - start]]
    for _ in range(2):  # The second round gives each request's steady time
        seconds.append([])
        for request in requests[1:]:
            start = time.perf_counter()
            answer(request)
            seconds[-1].append(time.perf_counter() - start)
    Path(wanted).write_bytes(pickle.dumps(([np.asarray(it) for it in first], seconds)))


if __name__ == "__main__":
    main()
