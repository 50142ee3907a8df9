"""A Hub model's networks as ONNX files, which PyTorch exports the first time."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import onnx

from models import architectures, catalog, export


def exported(repository: str, part: str, load: Callable[[], architectures.Signed]) -> Path:
    folder = catalog.CACHE / "exports" / f"{quote(repository, safe='')}.{part}"
    if not folder.exists():
        print(f"exporting the {part} of {repository}, once", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
            staged = Path(staging) / "model"
            staged.mkdir()
            model = export.to_onnx(load(), torchscript=False)
            onnx.save(model, staged / "model.onnx", save_as_external_data=True, location="weights")
            staged.rename(folder)
    return folder / "model.onnx"
