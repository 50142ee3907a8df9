"""The server on the stand-ins for GPUs' drivers."""

import signal
from pathlib import Path

import pytest

from tests.apps.server.harness import ROOT, TWICE, serving, tensor, wait_until, write_models

SQUARE = "(float[2048,2048] x) => (float[2048,2048] y) { y = MatMul(x, x) }"


def test_an_unusable_gpu_is_left_out(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", str(ROOT / "build/tests/engine/devices/hip/7")
    )  # Its third is a gfx803
    with serving(write_models(tmp_path, {"m": SQUARE}), "--device", "auto") as server:
        assert server.call("/v2/models/m/ready").status == 200


def test_is_not_healthy_once_its_gpu_is_dead(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("LD_PRELOAD", str(ROOT / "build/tests/apps/server/libmortal_gpu.so"))
    probes = "/v2/health/live", "/v2/health/ready", "/v2/models/m/ready"
    folder = write_models(tmp_path, {"m": TWICE})
    with serving(folder, "--device", "cuda", cache=tmp_path / ".cache") as server:
        assert server.infer("m", tensor([1], [1, 1])).status == 200
        assert server.infer("m", tensor([1], [1])).status == 400
        assert [server.call(path).status for path in probes] == [200] * 3
        server.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: server.call(probes[0]).status != 200)
        assert all(server.call(path).refuses(503, "has failed") for path in probes)
        assert server.call("/v2/repository/index", {}).json[0]["state"] == "UNAVAILABLE"
        assert server.infer("m", tensor([1], [1, 1])).status == 500
        assert "cuda:0 has failed" in server.log()
