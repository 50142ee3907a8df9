"""The server on the stand-in for NVIDIA's driver."""

import signal
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.apps.server.harness import ROOT, serving_text, wait_until
from tests.apps.text.decoders import write_decoder
from tests.apps.text.encoders import write_reranker


@pytest.mark.parametrize("write", [write_decoder, write_reranker])
def test_is_not_healthy_once_its_gpu_is_dead(
    write: Callable, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("LD_PRELOAD", str(ROOT / "build/tests/apps/server/libmortal_gpu.so"))
    with serving_text(f"m={write(tmp_path)}", "--device", "cuda") as server:
        assert server.call("/health").status == 200
        server.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: server.call("/health").status != 200)
        assert server.call("/health").refuses(503, "cuda:0 has failed")
