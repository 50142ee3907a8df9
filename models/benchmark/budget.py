"""Checks that `smalti build --max-error` keeps its promise on inputs that it never saw.

    python -m models.benchmark.budget --photos DIR resnet50=0.002,0.1 whisper_encoder=0.05
    python -m models.benchmark.budget --prepare all-MiniLM-L6-v2 flan_t5_encoder whisper_encoder

The networks are the zoo's, with their published weights, and the reference is ONNX Runtime's
float32. Each build starts with empty kernel caches. Exits with 1 if an error is over its budget.

A network's inputs are made once, and kept in the folder --work. With that folder and the models, a
machine needs no network, tokenizer or speech synthesiser.
"""

import argparse
import os
import re
import shlex
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from models import catalog, real_inputs, reference, zoo
from models.command import DEFAULT_BINARY, Smalti
from models.real_inputs import Inputs
from models.samples import Tensors

NETWORKS = ("resnet50", "all-MiniLM-L6-v2", "flan_t5_encoder", "whisper_encoder")
BUDGETS = "0.0005,0.01,0.1"


def make_inputs(network: str, photos: Path | None) -> Inputs:
    tokens = ["input_ids", "attention_mask"]
    match network:
        case "all-MiniLM-L6-v2":
            return real_inputs.sentences("Xenova/all-MiniLM-L6-v2", [*tokens, "token_type_ids"])
        case "flan_t5_encoder":
            return real_inputs.sentences("google/flan-t5-small", tokens)
        case "whisper_encoder":
            return real_inputs.speech()
    if photos is None:
        sys.exit(f"{network} needs --photos DIR")
    return real_inputs.photographs(photos)


def stored_inputs(network: str, photos: Path | None, work: Path) -> Path:
    """An archive with an array for each SET/NUMBER/INPUT, made first if it is missing."""
    path = work / f"{network}.npz"
    if not path.exists():
        arrays = {
            f"{kind}/{number:03}/{name}": array
            for kind, samples in zip(
                ("samples", "fresh"), make_inputs(network, photos), strict=True
            )
            for number, sample in enumerate(samples)
            for name, array in sample.items()
        }
        work.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, allow_pickle=False, **arrays)
    return path


def unpack(archive: Path, folder: Path) -> None:
    for key, array in np.load(archive).items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{key}.npy", array)


def redraw(folder: Path, count: int, random: np.random.Generator) -> None:
    """Makes samples of `count` inputs of either set, and fresh inputs of the rest."""
    inputs = sorted(folder.glob("*/*"))
    for place, number in enumerate(random.permutation(len(inputs))):
        inputs[number].rename(folder / ("samples" if place < count else "fresh") / f"r{place:03}")


def shape_flags(folder: Path) -> list[str]:
    """Ranges that cover every input, so that the engine holds code."""
    shapes = defaultdict(list)
    for file in folder.glob("*/*/*.npy"):
        shapes[file.stem].append(np.load(file, mmap_mode="r").shape)
    return [
        f"--shape={name}=" + "x".join(f"{min(it)}..{max(it)}" for it in zip(*all_, strict=True))
        for name, all_ in shapes.items()
    ]


def fresh_errors(model: Path, engine: Smalti, fresh: Path) -> tuple[float, list[float]]:
    """The error over all the fresh inputs, and that of each. The networks have one output."""
    session = reference.open_session(model)
    expected, actual = [], []
    for sample in sorted(fresh.iterdir()):
        files = {file.stem: file for file in sample.iterdir()}
        inputs: Tensors = {name: np.load(file) for name, file in files.items()}
        ((name, output),) = reference.run(session, inputs).items()
        expected.append(output.ravel())
        with tempfile.TemporaryDirectory() as folder:
            engine.call("run", *(f"-i{key}={file}" for key, file in files.items()), "-o", folder)
            actual.append(np.load(Path(folder, f"{name}.npy")).ravel())
    whole = reference.relative_l2(np.concatenate(actual), np.concatenate(expected))
    return whole, list(map(reference.relative_l2, actual, expected))


def check(model: Path, inputs: Path, budget: float, binary: Path, flags: list[str]) -> bool:
    """Prints what the build reports on the standard error, and a row of the table."""
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        os.environ["SMALTI_CACHE_DIR"] = os.environ["CUDA_CACHE_PATH"] = str(work / "cache")
        engine = work / "engine.smalti"
        words = [f"--max-error={budget}", f"--samples={inputs}/samples", f"-o{engine}"]
        start = time.monotonic()
        report = Smalti(binary, model, {}, flags).call("build", *words, *shape_flags(inputs))
        seconds = time.monotonic() - start
        print(report, file=sys.stderr)
        error, each = fresh_errors(model, Smalti(binary, engine, {}, flags), inputs / "fresh")
    (mix,) = re.findall(r"^chose (.*)", report, re.MULTILINE)
    (reported,) = re.findall(r"relative L2 error (\S+),", report)
    within = sum(it <= budget for it in each)
    print(
        f"| {model.parent.name} | {budget:g} | {mix} | {reported} | {error:.1e} "
        f"| {within} of {len(each)} | {seconds:.0f} |",
        flush=True,
    )
    return error <= budget


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.budget",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", default=NETWORKS, metavar="NAME[=E,...]", help=f"by default {BUDGETS}")
    add("--photos", type=Path, help="a folder of photographs, for resnet50")
    add("--prepare", action="store_true", help="only make the inputs")
    add("--draw", type=int, metavar="COUNT", help="for each build, so many samples at random")
    add("--smalti", type=Path, default=DEFAULT_BINARY, help="the binary (build/bin/smalti)")
    add("--flags", type=shlex.split, default="--device cuda", help="of the build and the runs")
    add("--models", type=Path, default=catalog.MODELS, help="holds NAME/model.onnx")
    add("--work", type=Path, default=catalog.CACHE / "real_inputs", help="keeps the inputs")
    args = parser.parse_args()
    cases = [case.partition("=")[::2] for case in args.cases]
    if unknown := [network for network, _ in cases if network not in NETWORKS]:
        parser.error(f"{unknown[0]} is none of {', '.join(NETWORKS)}")
    archives = {network: stored_inputs(network, args.photos, args.work) for network, _ in cases}
    if args.prepare:
        print(*archives.values(), sep="\n")
        return 0

    print("| Network | Budget | Mix | Set aside | Fresh | Fresh inputs within it | Build, s |")
    print("|---|--:|---|--:|--:|--:|--:|")
    kept, random = True, np.random.default_rng(0)
    for network, budgets in cases:
        model = zoo.fetch(network, args.models) / "model.onnx"
        for budget in map(float, (budgets or BUDGETS).split(",")):
            with tempfile.TemporaryDirectory() as folder:
                unpack(archives[network], Path(folder))
                if args.draw:
                    redraw(Path(folder), args.draw, random)
                kept &= check(model, Path(folder), budget, args.smalti, args.flags)
    return int(not kept)


if __name__ == "__main__":
    sys.exit(main())
