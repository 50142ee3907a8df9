"""Times a Generator beside llama.cpp on the CPU, on SmolLM2-135M with 4-bit weights.

    python -m models.benchmark.llama_cpp LLAMA_BATCHED_BENCH... --threads 2

Each argument is one build's llama-batched-bench. The engines take turns, with a process for each
workload, and a figure is the best of the rounds. Smalti's log-probabilities after a prompt are
checked against ONNX Runtime's. Exits with 1 if they are wrong.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models import catalog, exporters, reference, zoo

CONTEXT, CHECKED_TOKENS = 2048, 200
# Clients, and the tokens of each one's prompt and output
ALONE, TOGETHER = (1, 512, 128), (8, 128, 64)
# Of Smalti's error, in units of what ONNX Runtime loses by rounding the activations to bytes
TOLERANCE = 2


@dataclass(frozen=True)
class Round:
    seconds: list[list[float]]  # Of the prefill and the decode of each workload
    peak_mb: float

    def rates(self) -> list[float]:
        (prefill, decode), together = self.seconds
        return [ALONE[2] / decode, ALONE[1] / prefill, TOGETHER[0] * TOGETHER[2] / sum(together)]


def run(command: list[str], given: str = "") -> tuple[str, float]:
    """Its output and its peak resident MB. getrusage would count this process's before the exec."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=errors)
        assert child.stdin
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(given.encode())
        peak = 0.0
        while child.poll() is None:
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak = int(found[1]) * 1024 / 1e6 if found else peak
            time.sleep(0.05)
        output.seek(0)
        errors.seek(0)
        if child.returncode != 0:
            sys.exit(f"{command[0]} failed:\n{errors.read()}")
        return output.read(), peak


def run_smalti(export: Path, job: dict[str, Any]) -> tuple[dict[str, Any], float]:
    worker = Path(__file__).with_name("llama_cpp_worker.py")
    text, peak = run([sys.executable, str(worker), str(export / "model.onnx")], json.dumps(job))
    return json.loads(text), peak


def llama_round(program: str, model: Path, threads: int) -> Round:
    seconds, peaks = [], []
    for clients, prompt, output in (ALONE, TOGETHER):
        options = {"-m": model, "-t": threads, "-c": CONTEXT, "--output-format": "jsonl"}
        options |= {"-npl": clients, "-npp": prompt, "-ntg": output}
        text, peak = run([program, *(str(it) for option in options.items() for it in option)])
        (row,) = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
        seconds.append([row["t_pp"], row["t_tg"]])
        peaks.append(peak)
    return Round(seconds, max(peaks))


def onnx_runtimes_logprobs(folder: Path, prompt: list[int]) -> np.ndarray:
    sizes = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    session = reference.open_session(folder / "model.onnx")
    empty = np.zeros((1, sizes["num_key_value_heads"], 0, sizes["head_size"]), np.float32)
    inputs = {it.name: empty for it in session.get_inputs()}
    inputs |= {"input_ids": np.array([prompt]), "attention_mask": np.ones((1, len(prompt)), int)}
    logits = session.run(["logits"], inputs)[0][0, -1].astype(np.float64)
    return np.asarray(logits - np.logaddexp.reduce(logits))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.llama_cpp",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("peers", nargs="+", metavar="LLAMA_BATCHED_BENCH")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=2)
    add("--work", type=Path, default=catalog.CACHE / "benchmark", help="keeps the GGUF")
    args = parser.parse_args()

    from tokenizers import Tokenizer

    # The first is what onnxruntime-genai exports for a CPU by default.
    export = exporters.fetch("genai", "smollm2", "int4", "cpu", "accuracy_level=4")
    unrounded = exporters.fetch("genai", "smollm2", "int4")
    gguf = args.work / "smollm2_q4_0.gguf"
    if not gguf.exists():
        from models.benchmark.gguf_writer import write_q4_0

        args.work.mkdir(parents=True, exist_ok=True)
        write_q4_0(Path(zoo.download_checkpoint(exporters.TRAINED["smollm2"])), gguf)

    tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
    sentences = Path(exporters.__file__).with_name("sentences.txt").read_text()
    checked = tokenizer.encode(sentences).ids[:CHECKED_TOKENS]
    job = {"threads": args.threads, "context": CONTEXT, "vocabulary": tokenizer.get_vocab_size()}
    rounds: dict[str, list[Round]] = {name: [] for name in ["Smalti", *args.peers]}
    for _ in range(args.rounds):
        alone, first_peak = run_smalti(export, job | {"workload": ALONE, "checked": checked})
        together, peak = run_smalti(export, job | {"workload": TOGETHER})
        peak = max(first_peak, peak)
        rounds["Smalti"].append(Round([alone["seconds"], together["seconds"]], peak))
        print(f"Smalti loaded in {alone['load']:.1f} s, and peaked at {peak:.0f} MB", flush=True)
        for peer in args.peers:
            rounds[peer].append(llama_round(peer, gguf, args.threads))

    print(f"\nTokens a second, with --threads {args.threads}\n")
    print(f"| | Decode | Prefill | {TOGETHER[0]} clients | Peak MB |\n|---|--:|--:|--:|--:|")
    for name, each in rounds.items():
        best = [*np.max([it.rates() for it in each], 0), min(it.peak_mb for it in each)]
        print(f"| {name} | {' | '.join(f'{it:.0f}' for it in best)} |")

    _, python = run([sys.executable, "-c", "import numpy, time; time.sleep(0.5)"])
    print(f"\nPython and NumPy alone hold {python:.0f} MB of Smalti's peak.")
    tokens, logprobs = map(np.array, zip(*alone["likeliest"], strict=True))
    exact, rounded = (onnx_runtimes_logprobs(it, checked)[tokens] for it in (unrounded, export))
    ours, theirs = (reference.relative_l2(it, exact) for it in (logprobs, rounded))
    print(f"Error of the log-probabilities: {ours:.1e}, and ONNX Runtime's {theirs:.1e}")
    return int(not ours <= TOLERANCE * theirs)


if __name__ == "__main__":
    sys.exit(main())
