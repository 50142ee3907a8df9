"""Times a network on a GPU in fp16, and again once it is quantised.

    python -m models.benchmark.quantised resnet50:64=int8 bert_384:32=fp8
    python -m models.benchmark.quantised resnet50:64=onnxruntime     its int8 quantiser, not ours

Last-bit differences flip roundings, so two right engines disagree about a quantised network. What
is checked is that Smalti is no farther from the float32 original than ONNX Runtime is on the same
file. Exits with 1 if it is.
"""

import argparse
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from models import catalog, reference
from models.benchmark.cases import DISTINCT_SAMPLES, Case, Workload, prepare
from models.command import DEFAULT_BINARY, Smalti, shape_flags
from models.samples import Tensors

# How much farther than ONNX Runtime's an output may be, for the luck of the roundings.
MARGIN = 1.25


@dataclass(frozen=True)
class Variant:
    load: Workload
    format: str

    @property
    def model(self) -> Path:
        return self.load.folder / f"{self.format}.onnx"

    def samples(self) -> Tensors:
        files = self.load.input_files().items()
        return {name: np.load(file)[:DISTINCT_SAMPLES] for name, file in files}


def quantise_with_onnxruntime(variant: Variant) -> None:
    from onnxruntime import quantization

    class Reader:
        batches = iter([variant.samples()])

        def get_next(self) -> Tensors | None:
            return next(self.batches, None)

    quantization.quantize_static(variant.load.model, variant.model, Reader(), per_channel=True)


def quantise(variant: Variant, binary: Path) -> None:
    if variant.format == "onnxruntime":
        return quantise_with_onnxruntime(variant)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "first").mkdir()
        for name, array in variant.samples().items():
            np.save(Path(folder, "first", f"{name}.npy"), array)
        flags = ["--to", variant.format, "--samples", folder, "-o", str(variant.model)]
        Smalti(binary, variant.load.model, {}).call("quantize", *flags)


def onnxruntime_error(variant: Variant, binary: Path) -> float:
    """On the first few samples. Writes the quantised model if it is missing."""
    if not variant.model.exists():
        quantise(variant, binary)
    outputs = reference.run(reference.open_session(variant.model, 4), variant.samples())
    expected = variant.load.expected()
    return max(reference.relative_l2(x, expected[name][: len(x)]) for name, x in outputs.items())


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.quantised",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("variants", nargs="+", metavar="CASE=FORMAT", help="int8, fp8 or onnxruntime")
    add("--smalti", type=Path, default=DEFAULT_BINARY, help="the binary (build/bin/smalti)")
    add("--flags", type=shlex.split, default="--device cuda --precision fp16", help="of both runs")
    add("--graphs", type=Path, default=catalog.WEIGHTLESS, help="folder of weightless graphs")
    add("--work", type=Path, default=catalog.CACHE / "benchmark", help="keeps models and inputs")
    args = parser.parse_args()
    pairs = [text.partition("=") for text in args.variants]
    variants = [Variant(Workload(Case.parse(case), args.work), to) for case, _, to in pairs]
    prepare(list({variant.load for variant in variants}), args.graphs)
    with ThreadPoolExecutor() as pool:
        limits = list(pool.map(lambda variant: onnxruntime_error(variant, args.smalti), variants))

    print("| Network:batch | Format | fp16, ms | Quantised | Speedup | Error | ONNX Runtime's |")
    print("|---|---|--:|--:|--:|--:|--:|")
    failed = False
    for variant, limit in zip(variants, limits, strict=True):
        inputs = variant.load.input_files()
        flags = [*args.flags, *shape_flags(inputs)]
        before = Smalti(args.smalti, variant.load.model, inputs, flags).bench()["median_ms"]
        smalti = Smalti(args.smalti, variant.model, inputs, flags)
        after, error = smalti.bench()["median_ms"], smalti.error(variant.load.expected())
        failed |= not error <= MARGIN * limit
        print(
            f"| {variant.load.name} | {variant.format} | {before:.3g} | {after:.3g} "
            f"| {before / after:.2f}x | {error:.1e} | {limit:.1e} |",
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
