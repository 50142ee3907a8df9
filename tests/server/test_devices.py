"""Which devices `auto` serves on, with the stand-in for HIP's runtime."""

from pathlib import Path

import pytest

from tests.server.harness import ROOT, serving, write_models

SQUARE = "(float[2048,2048] x) => (float[2048,2048] y) { y = MatMul(x, x) }"


def test_an_unusable_gpu_is_left_out(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("LD_LIBRARY_PATH", str(ROOT / "build/tests/hip/7"))  # Its third is a gfx803
    with serving(write_models(tmp_path, {"m": SQUARE}), "--device", "auto") as server:
        assert server.call("/v2/models/m/ready").status == 200
