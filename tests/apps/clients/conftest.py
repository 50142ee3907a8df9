"""Other people's programs, unmodified. `./dev test --full` runs these in their own environment."""

from collections.abc import Iterator

import pytest
from selenium import webdriver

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


@pytest.fixture(scope="module")
def browser() -> Iterator[webdriver.Chrome]:
    options = webdriver.ChromeOptions()
    options.binary_location = "/usr/bin/chromium"
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as started:
        yield started
