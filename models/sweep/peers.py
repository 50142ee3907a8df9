"""What a draw is checked against and timed beside."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models import reference
from models.benchmark.operators import median_ms
from models.samples import Tensors
from models.sweep.draw import Draw

Answer = tuple[NDArray[Any], float]  # the result, and the milliseconds that it takes


def onnx_runtime(model: Path, inputs: Tensors, threads: int) -> Answer:
    call = partial(reference.open_session(model, threads).run, None, inputs)
    return call()[0], median_ms(call)


def pytorch(draw: Draw, operands: Tensors, device: str) -> Answer:
    """The result is computed in float32. The time is of eager fp16, replayed from a CUDA graph."""
    import torch  # only this peer needs it

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    narrow = [torch.from_numpy(it).to(device) for it in operands.values()]
    with torch.no_grad():
        wide = [it.float() if it.is_floating_point() else it for it in narrow]
        expected = np.asarray(draw.peer(torch, *wide).cpu())
        call = partial(draw.peer, torch, *narrow)
        if device == "cpu":
            return expected, median_ms(partial(draw.peer, torch, *wide))
        torch.backends.cudnn.benchmark = True
        call()
        graph, repeats = torch.cuda.CUDAGraph(), 4
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                call()
        return expected, median_ms(graph.replay, 5, torch.cuda.synchronize) / repeats
