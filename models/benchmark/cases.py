"""The benchmark's cases, and the files that each needs: a model, inputs and expected outputs."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from models import catalog, reference, zoo
from models.samples import Tensors, make_inputs

GPU_CASES = [
    "resnet50:1",
    "resnet50:64",
    "efficientnet_b0:1",
    "efficientnet_b0:64",
    "vit_b16:1",
    "vit_b16:64",
    "bert_128:1",
    "bert_384:32",
    "minilm_128:1",
    "whisper_small_encoder:1",
    "convnext_tiny:1",
    "convnext_tiny:64",
    "swin_tiny:1",
    "swin_tiny:64",
    "unet:1",
    "unet:16",
    "sd_vae_decoder:1",
    "sd_unet:2",
    "unet3d:1",
    "lstm:32",
    "gru:8",
    "resnext50:32",
    "r3d:8",
    "deeplabv3:4",
    "fcos:4",
    "dlrm:4096",
    "gpt2_prefill_1024:8",
    "t5_small_encoder_512:16",
    "wav2vec2_base:4",
    "densenet121:32",
    "mobilevit_s:64",
    "segformer_b2:4",
    "detr_r50:4",
    "depth_anything_s:4",
    "timesformer:2",
    "hifigan:4",
    "conformer:8",
    "modernbert_1024:8",
    "deberta_v3_256:16",
    "qwen2_prefill_1024:4",
]
CPU_CASES = ["resnet50:1", "efficientnet_b0:1", "vit_b16:1", "bert_128:1", "minilm_128:1"]

# A large batch repeats this many samples in a random order, so that its reference is cheap and yet
# a kernel that reads the wrong sample is caught.
DISTINCT_SAMPLES = 4


@dataclass(frozen=True)
class Case:
    """An architecture at one size, written ARCHITECTURE[_LENGTH]:BATCH."""

    architecture: str
    batch: int
    length: int = 0

    @staticmethod
    def parse(text: str) -> "Case":
        name, _, batch = text.partition(":")
        stem, _, length = name.rpartition("_")
        architecture, tokens = (stem, int(length)) if length.isdigit() else (name, 0)
        network = catalog.UNTRAINED.get(architecture)
        if network is None or (network.sample_shape is None) != (tokens > 0) or int(batch) < 1:
            raise ValueError(text)
        return Case(architecture, int(batch), tokens)

    def __str__(self) -> str:
        length = f"_{self.length}" if self.length else ""
        return f"{self.architecture}{length}:{self.batch}"

    @property
    def file_name(self) -> str:
        return str(self).replace(":", "-")


@dataclass(frozen=True)
class Workload:
    """A case's files in the work folder."""

    case: Case
    work: Path
    ragged: bool = False  # whether a mask hides the ends of sequences

    @property
    def name(self) -> str:
        return str(self.case)

    @property
    def model(self) -> Path:
        return self.work / f"{self.case.architecture}.onnx"

    @property
    def folder(self) -> Path:
        return self.work / (self.case.file_name + ("-ragged" if self.ragged else ""))

    @property
    def expected_file(self) -> Path:
        return self.folder / "expected.npz"

    def input_files(self) -> dict[str, Path]:
        return {path.stem: path for path in sorted(self.folder.glob("*.npy"))}

    def expected(self) -> Tensors:
        return dict(np.load(self.expected_file))


def prepare(workloads: list[Workload], graphs: Path) -> None:
    """Writes whatever files the workloads lack, on all cores."""
    cores = len(os.sched_getaffinity(0))
    without_model = {load.model: load for load in workloads if not load.model.exists()}
    without_data = [load for load in workloads if not load.expected_file.exists()]
    threads = min(cores, max(2, cores // max(1, len(without_data))))
    with ProcessPoolExecutor(cores) as pool:
        list(pool.map(partial(_write_model, graphs=graphs), without_model.values()))
        list(pool.map(partial(_write_data, threads=threads), without_data))


def _write_model(load: Workload, graphs: Path) -> None:
    load.work.mkdir(parents=True, exist_ok=True)
    unfinished = load.model.with_suffix(".partial.onnx")
    name = load.case.architecture
    apart = catalog.UNTRAINED[name].large
    (load.work / f"{name}.data").unlink(missing_ok=True)
    model = zoo.refilled(name, graphs)
    onnx.save(model, unfinished, save_as_external_data=apart, location=f"{name}.data")
    unfinished.rename(load.model)


def _write_data(load: Workload, threads: int) -> None:
    case = load.case
    distinct = min(case.batch, DISTINCT_SAMPLES)
    order = np.random.default_rng(0).permutation(case.batch) % distinct
    graph = onnx.load(load.model, load_external_data=False).graph
    samples = make_inputs(graph, distinct, case.length, padded=load.ragged)
    outputs = reference.run(reference.open_session(load.model, threads), samples)
    load.folder.mkdir(exist_ok=True)
    for name, array in samples.items():
        np.save(load.folder / f"{name}.npy", array[order])
    unfinished = load.expected_file.with_suffix(".partial.npz")
    np.savez(unfinished, allow_pickle=False, **{name: x[order] for name, x in outputs.items()})
    unfinished.rename(load.expected_file)
