"""Times a mixture of experts on one core, beside ONNX Runtime: python -m models.benchmark.experts

It has 16 gated experts of 1,024 by 512, and each token takes two. Exits with 1 if it is wrong.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import onnx.parser
from onnx import numpy_helper

import smalti
from models import reference
from models.samples import Tensors

EXPERTS, HIDDEN, WIDTH, BLOCK = 16, 1024, 512, 32
TOKENS = 8, 64, 256, 1024, 4096
RANDOM = np.random.default_rng(0)


def model_of(quantised: bool) -> bytes:
    call = 'k = 2, activation_type = "swiglu", swiglu_fusion = 1, normalize_routing_weights = 1>'
    if quantised:
        call = f'QMoE<block_size = {BLOCK}, {call}(x, routes, up, up_scales, "", down, down_scales)'
    else:
        call = f'MoE<{call}(x, routes, up, "", down)'
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        experts (float[n,{HIDDEN}] x, float[n,{EXPERTS}] routes) => (float[n,{HIDDEN}] y)
        {{ y = com.microsoft.{call} }}""")
    weights: Tensors = {}
    for name, (rows, depth) in {"up": (2 * WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
        if quantised:
            weights[name] = RANDOM.integers(0, 256, (EXPERTS, rows, depth // 2), np.uint8)
            weights[f"{name}_scales"] = RANDOM.random((EXPERTS, rows, depth // BLOCK), "f") / 64
        else:
            weights[name] = RANDOM.standard_normal((EXPERTS, rows, depth), "f") / 32
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    return bytes(model.SerializeToString())


def least_ms(run: Callable[[None, Tensors], object], feed: Tensors) -> float:
    """Of the CPU's time, which other work on the machine hardly changes."""
    times = []
    for _ in range(3):
        start = time.process_time()
        run(None, feed)
        times.append(time.process_time() - start)
    return min(times) * 1e3


def main() -> int:
    is_right = True
    for quantised in False, True:
        model = model_of(quantised)
        peer = reference.open_session(model)
        for tokens in TOKENS:
            shapes = {"x": (tokens, HIDDEN), "routes": (tokens, EXPERTS)}
            feed = {name: RANDOM.standard_normal(it, "f") for name, it in shapes.items()}
            ours = smalti.InferenceSession(model, device="cpu", threads=1)
            error = reference.relative_l2(ours.run(None, feed)[0], peer.run(None, feed)[0])
            is_right &= error < 1e-4
            print(
                f"{'4 bits' if quantised else 'float32'}, {tokens} tokens: "
                f"Smalti {least_ms(ours.run, feed):.1f} ms, "
                f"ONNX Runtime {least_ms(peer.run, feed):.1f} ms, error {error:.0e}"
            )
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
