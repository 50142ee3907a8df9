import pytest

from tests.apps.server.harness import CACHE


@pytest.fixture(autouse=True)
def kernel_cache(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(CACHE))
