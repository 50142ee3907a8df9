"""The CPU time of classifying a folder of JPEGs, beside a short ONNX Runtime and Pillow script.

    python -m models.benchmark.photos
    python -m models.benchmark.photos --size 4000x3000 --long 0

The JPEGs are drawn from a seed. Each time is a whole process's, user and system, and the programs
take turns. Smalti's scores are checked against ONNX Runtime's on pixels that NumPy has resized
with the same filter. Exits with 1 if they are wrong.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image, ImageChops

from models import zoo
from models.benchmark.photos_peer import DEVIATION, MEAN
from models.command import DEFAULT_BINARY
from models.reference import relative_l2
from models.resampling import resampled

# A level that lies halfway between two may round either way, which is one part in 255.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    peak_bytes: int


def measure(*words: object, cache: Path) -> Usage:
    environment = os.environ | {"SMALTI_CACHE_DIR": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    process = subprocess.Popen(list(map(str, words)), env=environment, stdout=subprocess.DEVNULL)
    peak = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        # The peak that wait4 gives would include this process's.
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(1024 * int(it) for it in re.findall(r"VmHWM:\s*(\d+)", status))])
        time.sleep(0.02)
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage(ended[2].ru_utime + ended[2].ru_stime, peak)


def write_photos(folder: Path, count: int, width: int, height: int) -> None:
    """Coloured clouds under a grain, which compress about as a camera's pictures do."""
    random = np.random.default_rng(0)

    def noise(cell: int, deviation: float) -> Image.Image:
        levels = random.normal(128, deviation, (height // cell + 1, width // cell + 1, 3))
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        return image.resize((width, height), Image.Resampling.BILINEAR)

    folder.mkdir()
    grain = ImageChops.add(noise(1, 6), noise(5, 12), offset=-128)
    for number in range(count):
        clouds = noise(max(width >> int(random.integers(1, 7)), 1), random.uniform(20, 70))
        ImageChops.add(clouds, grain, offset=-128).save(folder / f"{number:06}.jpg", quality=90)


def expected_scores(model: Path, folder: Path) -> NDArray[Any]:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (port,) = session.get_inputs()
    rows = []
    for file in sorted(folder.iterdir()):
        levels = resampled(np.asarray(Image.open(file)), *port.shape[2:]).round()
        pixels = ((levels / 255 - MEAN) / DEVIATION).astype(np.float32)
        rows.append(session.run(None, {port.name: pixels.transpose(2, 0, 1)[None]})[0][0])
    return np.stack(rows)


def smalti_command(binary: Path, model: Path, photos: Path, results: Path) -> list[object]:
    mean, deviation = (",".join(map(str, numbers)) for numbers in (MEAN, DEVIATION))
    flags = "--device=cpu", f"--mean={mean}", f"--std={deviation}"
    return [binary, "run", model, photos, "-o", results, *flags]


def print_times(usages: dict[str, list[Usage]]) -> None:
    medians = {name: statistics.median(it.cpu_seconds for it in us) for name, us in usages.items()}
    print("| Program | CPU seconds | Range | Smalti's time over it | Peak MB |")
    print("|---|--:|--:|--:|--:|")
    for name, rounds in usages.items():
        seconds = [it.cpu_seconds for it in rounds]
        print(
            f"| {name} | {medians[name]:.2f} | {min(seconds):.2f} to {max(seconds):.2f} "
            f"| {medians['Smalti'] / medians[name]:.2f} "
            f"| {max(it.peak_bytes for it in rounds) / 1e6:.0f} |"
        )


def compare(binary: Path, model: Path, work: Path, rounds: int) -> bool:
    """Prints the times, and tells whether Smalti's scores are right."""
    photos, cache = work / "photos", work / "cache"
    smalti = smalti_command(binary, model, photos, work / "results")
    peer = [sys.executable, Path(__file__).with_name("photos_peer.py"), model, photos]
    commands = {
        "Smalti": smalti,
        "The script": [*peer, work / "peer.npy", 0],
        "The script, on one thread": [*peer, work / "peer.npy", 1],
    }
    usages = {"Smalti, with an empty cache": [measure(*smalti, cache=cache)]}
    for _ in range(rounds):
        for name, command in commands.items():
            usages.setdefault(name, []).append(measure(*command, cache=cache))
    print_times(usages)

    (file,) = (work / "results").glob("*.npy")
    scores, expected = np.load(file), expected_scores(model, photos)
    error = max(map(relative_l2, scores, expected))
    print(f"\nThe worst file's error is {error:.1e}.")
    for name, other in {"same": expected, "script's bilinear": np.load(work / "peer.npy")}.items():
        same = np.sum(scores.argmax(1) == other.argmax(1))
        print(f"With the {name} filter, top-1 agrees in {same} of {len(scores)}.", flush=True)
    return scores.shape == expected.shape and error <= TOLERANCE


def measure_long_job(binary: Path, model: Path, work: Path, count: int) -> bool:
    """Links to the same photographs again and again. Tells whether each got its scores again."""
    photos, many = sorted((work / "photos").iterdir()), work / "many"
    many.mkdir()
    for number in range(count):
        (many / f"{number:06}.jpg").hardlink_to(photos[number % len(photos)])
    usage = measure(*smalti_command(binary, model, many, work / "long"), cache=work / "cache")
    print(f"{count} files: {usage.cpu_seconds:.0f} CPU s, peak {usage.peak_bytes / 1e6:.0f} MB.")
    first, again = (np.load(next((work / it).glob("*.npy"))) for it in ("results", "long"))
    errors = map(relative_l2, again, first[np.arange(count) % len(first)])
    return len(again) == count and max(errors) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.photos",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--model", type=Path, help="of [N,3,H,W]; the zoo's ResNet-18 by default")
    parser.add_argument("--smalti", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--size", default="1600x1200", help="of the photographs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", type=int, default=20000, help="files for the test of memory")
    args = parser.parse_args()
    if min(args.count, args.rounds) < 1 or not re.fullmatch(r"[1-9]\d*x[1-9]\d*", args.size):
        parser.error("--count and --rounds are at least 1, and --size is WIDTHxHEIGHT")
    model = args.model or zoo.fetch("resnet18") / "model.onnx"

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        width, height = map(int, args.size.split("x"))
        write_photos(work / "photos", args.count, width, height)
        size = statistics.mean(it.stat().st_size for it in (work / "photos").iterdir())
        print(f"{args.count} JPEGs of {args.size} pixels and {size / 1e3:.0f} kB\n")
        passed = compare(args.smalti, model, work, args.rounds)
        if args.long > 0:
            passed &= measure_long_job(args.smalti, model, work, args.long)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
