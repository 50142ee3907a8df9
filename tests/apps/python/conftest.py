from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def kernel_cache(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(Path(__file__).parents[3] / "build/test-cache"))
