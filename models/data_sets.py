"""Reads ONNX test folders."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import numpy_helper

from models.samples import Tensors


@dataclass(frozen=True)
class StoredDataSet:
    """One test_data_set_N folder."""

    folder: Path

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name.rpartition('_')[2]}"

    @property
    def model(self) -> Path:
        return self.folder.with_name("model.onnx")

    def input_files(self) -> dict[str, Path]:
        return {onnx.load_tensor(file).name: file for file in self.folder.glob("input_*.pb")}

    def expected(self) -> Tensors:
        tensors = map(onnx.load_tensor, self.folder.glob("output_*.pb"))
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def data_sets_in(folder: Path) -> list[StoredDataSet]:
    return [StoredDataSet(path) for path in sorted(folder.glob("test_data_set_*"))]
