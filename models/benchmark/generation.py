"""Times a Generator on a Llama of random weights: decode steps, a prefill, and whole workloads.

    python -m models.benchmark.generation 1b --weights int4
    python -m models.benchmark.generation 8b --workloads 2048x128/128 430x1000/1000

The likeliest tokens' log-probabilities after a prompt are checked against ONNX Runtime's on the
CPU. Exits with 1 if they are wrong.
"""

import argparse
import re
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

import smalti
from models import catalog, decoders, weightless
from models.benchmark.decoders import TOLERANCE, expected_logits
from models.reference import relative_l2

VOCABULARY, KV_HEADS, HEADS, CONTEXT = 128256, 8, 32, 8192
GREEDY = smalti.Sampling(temperature=0)
CHECKED_TOKENS = 300


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    intermediate: int

    @property
    def depth(self) -> int:
        return self.hidden // HEADS


# Llama 3.2 1B and 3.1 8B
SIZES = {"1b": Sizes(16, 2048, 8192), "8b": Sizes(32, 4096, 14336)}
QUANTISERS = {"int4": decoders.to_four_bits, "fp8": decoders.to_float8}

LAYER = """
    a{n} = SimplifiedLayerNormalization(x{n}, gain)  qkv{n} = MatMul(a{n}, QKV{n})
    m{n}, next_k{n}, next_v{n} = com.microsoft.GroupQueryAttention<num_heads = {heads},
        kv_num_heads = {kv_heads}, do_rotary = 1>(qkv{n}, "", "", k{n}, v{n}, lasts, all, cos, sin)
    o{n} = MatMul(m{n}, O{n})  y{n} = Add(x{n}, o{n})
    b{n} = SimplifiedLayerNormalization(y{n}, gain)
    g{n} = MatMul(b{n}, G{n})  u{n} = MatMul(b{n}, U{n})  s{n} = Sigmoid(g{n})
    t{n} = Mul(g{n}, s{n})  h{n} = Mul(t{n}, u{n})  d{n} = MatMul(h{n}, D{n})
    x{next} = Add(y{n}, d{n})"""


def weightless_llama(sizes: Sizes) -> onnx.ModelProto:
    """In float16, with the operators of onnxruntime-genai's exports."""
    numbers = range(sizes.layers)
    caches = [f"{it}{n}" for n in numbers for it in "kv"]
    past = "".join(f", float16[b,{KV_HEADS},p,{sizes.depth}] {it}" for it in caches)
    present = "".join(f", float16[b,{KV_HEADS},t,{sizes.depth}] next_{it}" for it in caches)
    body = "".join(LAYER.format(n=n, next=n + 1, heads=HEADS, kv_heads=KV_HEADS) for n in numbers)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        llama (int64[b,n] input_ids, int64[b,t] attention_mask{past})
            => (float16[b,n,{VOCABULARY}] logits{present}) <int64[1] one = {{1}}> {{
            counts = ReduceSum(attention_mask, one)  ends = Sub(counts, one)
            lasts = Cast<to = 6>(ends)  length = Shape<start = 1>(attention_mask)
            all = Cast<to = 6>(length)  x0 = Gather(Embedding, input_ids)  {body}
            z = SimplifiedLayerNormalization(x{sizes.layers}, gain)  logits = MatMul(z, Head) }}""")
    hidden, wide = sizes.hidden, sizes.intermediate
    shapes = {"Embedding": (VOCABULARY, hidden), "Head": (hidden, VOCABULARY)}
    for n in numbers:
        shapes[f"QKV{n}"] = (hidden, hidden + 2 * KV_HEADS * sizes.depth)
        shapes |= {f"O{n}": (hidden, hidden), f"D{n}": (wide, hidden)}
        shapes |= {f"G{n}": (hidden, wide), f"U{n}": (hidden, wide)}
    for name, shape in shapes.items():
        tensor = model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT16, dims=shape)
        depth = 1 if name == "Embedding" else shape[0]
        weightless.set_deviation(tensor, decoders.GAIN / depth**0.5)
    angles = np.outer(np.arange(CONTEXT), 5e5 ** -np.linspace(0, 1, sizes.depth // 2, False))
    for name, array in {
        "gain": np.ones(hidden),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }.items():
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float16), name))
    return model


def filled_llama(size: str, weights: str, folder: Path) -> Path:
    path = folder / f"llama_{size}_gqa{'' if weights == 'fp16' else '_' + weights}.onnx"
    if not path.exists():
        model = weightless_llama(SIZES[size])
        if weights != "fp16":
            QUANTISERS[weights](model)
        folder.mkdir(parents=True, exist_ok=True)
        decoders.save_filled(model, path)
    return path


class Driver:
    def __init__(self, generator: smalti.Generator) -> None:
        self._generator = generator
        self._random = np.random.default_rng(0)

    def prompt(self, length: int) -> list[int]:
        return [int(it) for it in self._random.integers(0, VOCABULARY, length)]

    def run(self, requests: int, prompt: int, output: int) -> list[list[float]]:
        """For each request, the seconds from the start to each of its tokens."""
        prompts = [self.prompt(prompt) for _ in range(requests)]
        start = time.perf_counter()
        times: dict[int, list[float]] = {
            self._generator.submit(it, GREEDY, max_tokens=output): [] for it in prompts
        }
        while requests > 0:
            events, now = self._generator.wait(), time.perf_counter()
            for event in events:
                if event.error:
                    raise RuntimeError(event.error)
                times[event.request].append(now - start)
                requests -= event.finish_reason is not None
        return list(times.values())

    def step_ms(self, sequences: int, cached: int) -> float:
        """Once the last sequence has been prefilled, and before the first has finished."""
        steps = 32
        times = self.run(sequences, cached - steps, 2 * steps + sequences // 2)[-1]
        return (times[steps + 4] - times[4]) / steps * 1e3

    def likeliest(self, prompt: list[int]) -> dict[int, float]:
        """The log-probabilities of the likeliest next tokens."""
        self._generator.submit(prompt, GREEDY, max_tokens=1, logprobs=20)
        return dict(self._generator.wait()[0].top_logprobs)


def last_logits(model: Path, sizes: Sizes, prompt: list[int]) -> NDArray[np.float64]:
    empty = np.zeros((1, KV_HEADS, 0, sizes.depth), np.float16)
    inputs = {f"{it}{n}": empty for n in range(sizes.layers) for it in "kv"}
    ids = np.array([prompt])
    inputs |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return np.asarray(expected_logits(model, inputs, 0)[0, -1], np.float64)


def without_rounded_activations(path: Path) -> Path:
    model = onnx.load(path, load_external_data=False)
    sources = {
        it.output[0]: it.input[0] for it in model.graph.node if it.op_type == "QuantizeLinear"
    }
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in sources:
            node.op_type, node.input[:] = "Identity", [sources[node.input[0]]]
    onnx.save(model, unrounded := path.with_suffix(".unrounded.onnx"))
    return unrounded


def is_right(
    model: Path, args: argparse.Namespace, prompt: list[int], likeliest: dict[int, float]
) -> bool:
    """A last bit can tip a float8 rounding, so two right engines soon round differently. In fp8,
    each is therefore compared with the model that rounds no activation."""
    sizes, tokens = SIZES[args.size], list(likeliest)
    logits = last_logits(model, sizes, prompt)
    tolerance = TOLERANCE
    if args.weights == "fp8":
        rounded, logits = logits, last_logits(without_rounded_activations(model), sizes, prompt)
        tolerance = 2 * relative_l2(rounded[tokens], logits[tokens])
    actual = np.array(list(likeliest.values())) + np.log(np.exp(logits).sum())
    error = relative_l2(actual, logits[tokens])
    print(f"error: {error:.1e}, of {tolerance:.1e} allowed")
    return error <= tolerance


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.generation",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("size", choices=SIZES)
    add("--weights", choices=["fp16", *QUANTISERS], default="fp16")
    add("--fp8-cache", action="store_true")
    add("--device", default="cuda")
    add("--sequences", type=int, nargs="*", default=[1, 8, 32, 128], help="in a decode step")
    add("--workloads", nargs="*", default=["2048x128/128"], metavar="REQUESTSxPROMPT/OUTPUT")
    add("--max-sequences", type=int, default=1024)
    add("--cache-tokens", type=int, default=430_000)
    add("--work", type=Path, default=catalog.CACHE / "benchmark", help="keeps the model")
    args = parser.parse_args()
    model = filled_llama(args.size, args.weights, args.work)

    start = time.perf_counter()
    with smalti.Generator(
        model,
        device=args.device,
        cache_tokens=args.cache_tokens,
        max_sequences=args.max_sequences,
        max_step_tokens=4096,
        max_waiting=1 << 16,
        fp8_cache=args.fp8_cache,
    ) as generator:
        print(f"load: {time.perf_counter() - start:.1f} s", flush=True)
        driver = Driver(generator)
        for count in args.sequences:
            print(f"step of {count}: {driver.step_ms(count, 1024):.2f} ms", flush=True)
        prefill = statistics.median(driver.run(1, 4096, 1)[0][0] for _ in range(5))
        print(f"prefill of 4096: {prefill * 1e3:.1f} ms", flush=True)
        for workload in args.workloads:
            requests, prompt, output = map(int, re.split("[x/]", workload))
            seconds = max(it[-1] for it in driver.run(requests, prompt, output))
            print(f"{workload}: {requests * output / seconds:.0f} tokens/s", flush=True)
        checked = driver.prompt(CHECKED_TOKENS)
        likeliest = driver.likeliest(checked)
    return int(not is_right(model, args, checked, likeliest))


if __name__ == "__main__":
    sys.exit(main())
