"""Libraries written for ONNX Runtime give the same results with Smalti in its place."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.apps.server.harness import DEMO, ROOT

SWAP = 'import sys, smalti; sys.modules["onnxruntime"] = smalti\n'
MAGIKA = """
import json, sys, magika
results = magika.Magika().identify_paths(sys.argv[1:])
print(json.dumps([[str(result.output.label), result.score] for result in results]))"""
RAPIDOCR = """
import json, sys, rapidocr
result = rapidocr.RapidOCR()(sys.argv[1])
print(json.dumps([[text, float(score)] for text, score in zip(result.txts, result.scores)]))"""


def results_of(program: str, *files: Path) -> list[list[Any]]:
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build/python")}
    command = [sys.executable, "-c", program, *files]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def labels_agreed(program: str, *files: Path) -> list[str]:
    ours, theirs = results_of(SWAP + program, *files), results_of(program, *files)
    assert ours == [[label, pytest.approx(score, abs=1e-3)] for label, score in theirs]
    return [label for label, _ in ours]


def test_magika() -> None:
    files = Path(__file__), ROOT / "README.md", DEMO / "sample.png"
    assert labels_agreed(MAGIKA, *files) == ["python", "markdown", "png"]


def test_rapidocr(tmp_path: Path) -> None:
    lines = ["Fused glass tiles", "Invoice 2468"]
    image = Image.new("RGB", (480, 160), "white")
    font = ImageFont.load_default(40)
    ImageDraw.Draw(image).multiline_text((20, 20), "\n".join(lines), "black", font, spacing=24)
    image.save(tmp_path / "page.png")
    assert labels_agreed(RAPIDOCR, tmp_path / "page.png") == lines
