"""Times a workload under ONNX Runtime on the CPU."""

import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from models import reference
from models.benchmark.cases import Workload
from models.command import read_tensor
from models.data_sets import StoredDataSet

WARM_UP_RUNS = 3
LEAST_RUNS = 10
LEAST_SECONDS = 2.0


def measure(load: Workload | StoredDataSet, threads: int) -> float:
    """Median milliseconds per run, in a process whose spinning threads end with it."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(_median_ms, load, threads).result()


def _median_ms(load: Workload | StoredDataSet, threads: int) -> float:
    session = reference.open_session(load.model, threads)
    inputs = {name: read_tensor(file).copy() for name, file in load.input_files().items()}
    seconds: list[float] = []
    while len(seconds) < WARM_UP_RUNS + LEAST_RUNS or sum(seconds) < LEAST_SECONDS:
        began = time.perf_counter()
        session.run(None, inputs)
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds[WARM_UP_RUNS:])
