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

Feed = dict[str, Any]


def answer(run: Callable[[Feed], Feed], request: list[Feed], past: str) -> list[Any]:
    """A request is one run, or several of a decoder, of which the first has the empty KV cache."""
    if not past:
        return list(run(request[0]).values())
    cache: Feed = {}
    for feed in request:
        (_, logits), *presents = run(feed | cache).items()
        cache = {name.replace("present", past): it for name, it in presents}
    return [logits]


def open_model(
    engine: str, model: str, threads: int, past: str
) -> Callable[[list[Feed]], list[Any]]:
    """Gives a function that answers a request. Smalti keeps a KV cache as a state."""
    library = importlib.import_module(engine)
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    keeps = engine == "smalti" and past
    extra = {"state": {f"{past}.*": "present.*"}} if keeps else {}
    session = library.InferenceSession(model, options, ["CPUExecutionProvider"], **extra)
    inputs, outputs = (
        [it.name for it in ports] for ports in (session.get_inputs(), session.get_outputs())
    )

    def run(feed: Feed) -> Feed:
        return dict(zip(outputs, session.run(None, {it: feed[it] for it in inputs}), strict=True))

    def answer_afresh(request: list[Feed]) -> list[Any]:
        if keeps:
            session.reset_states()
        return answer(run, request, past)

    return answer_afresh


def main() -> None:
    engine, model, given, wanted, threads, past = sys.argv[1:]
    requests = pickle.loads(Path(given).read_bytes())
    start = time.perf_counter()
    respond = open_model(engine, model, int(threads), past)
    answers = [respond(requests[0])]
    seconds = [[time.perf_counter() - start]]
    for _ in range(2):  # The second round gives each request's steady time
        seconds.append([])
        del answers[1:]
        for request in requests[1:]:
            start = time.perf_counter()
            outputs = respond(request)
            seconds[-1].append(time.perf_counter() - start)
            answers.append(outputs)
    Path(wanted).write_bytes(pickle.dumps((answers, seconds)))


if __name__ == "__main__":
    main()
