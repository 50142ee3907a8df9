"""Other people's programs, unmodified. `./dev test --full` runs these in their own environment."""

from collections.abc import Iterator

import pytest

from tests.apps.server.harness import (
    AWKWARD_NAME,
    DEMO,
    NEGATE,
    ROOT,
    TWICE,
    Server,
    serving,
    write_models,
)


@pytest.fixture(autouse=True)
def kernel_cache(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(ROOT / "build/test-cache"))


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    models = {
        "twice/1/model": NEGATE,
        "twice/2/model": TWICE,
        "text": "(string[n] x) => (string[n] y) { y = StringConcat(x, x) }",
        AWKWARD_NAME: NEGATE,
    }
    folder = write_models(tmp_path_factory.mktemp("models"), models)
    (folder / "shapes.onnx").symlink_to(DEMO / "shapes.onnx")
    with serving(folder) as started:
        yield started
