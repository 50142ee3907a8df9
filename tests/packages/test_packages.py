"""Each way to install Smalti works outside the checkout, on the demo model.

Two of them build the last commit. So that ccache has their objects from `./dev build`, they
compile as that does: in the sources' own build/, with its options and its copies of ONNX and CUDA.
"""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.apps.server.harness import DEMO, ROOT, running, serving
from tests.apps.text.encoders import write_embedder

pytestmark = pytest.mark.full

STAR = (DEMO / "labels.txt").read_text().split().index("star")
CLASSIFY = """
import sys, numpy, smalti
session = smalti.InferenceSession(sys.argv[1])
print(session.run(None, {session.get_inputs()[0].name: numpy.load("pixels.npy")})[0].argmax())"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))
    image = Image.open(DEMO / "sample.png").convert("RGB").resize((32, 32))
    np.save("pixels.npy", np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255)


def call(*words: object) -> str:
    return subprocess.check_output([str(word) for word in words], text=True)


def package(pattern: str) -> Path:
    """As `./dev package` left it."""
    (path,) = ROOT.glob(f"build/packages/{pattern}")
    assert path.stat().st_size < 50_000_000
    return path


def options_of_the_build() -> list[str]:
    cache = (ROOT / "build/CMakeCache.txt").read_text()
    options = re.findall(r"^SMALTI_(?:ONNX_DIR|CUDA_INCLUDE|WERROR):.*", cache, re.MULTILINE)
    return [f"-D{option}" for option in options]


def check_programs(folder: Path) -> None:
    labels = "--labels", DEMO / "labels.txt"
    printed = call(folder / "smalti", "run", DEMO / "shapes.onnx", "-i", "pixels.npy", *labels)
    assert re.search("|".join(labels[1].read_text().split()), printed)[0] == "star"
    with serving(DEMO, program=folder / "smalti-serve") as server:
        assert server.call("/v2/models/shapes/ready").status == 200


def check_needs_only_the_run_times(binary: Path, prefix: Path) -> None:
    found = dict(re.findall(r"(\S+)\.so\S* => (.*) \(", call("ldd", binary)))
    outside = {name for name, path in found.items() if prefix not in Path(path).resolve().parents}
    assert outside == {"libc", "libm", "libgcc_s", "libstdc++"}


def check_consumer(lines: str, *flags: str) -> None:
    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user CXX)
        {lines}
        add_executable(classify "{ROOT}/apps/examples/classify.cpp")
        target_link_libraries(classify smalti::smalti)""")
    call("cmake", "-S", ".", "-B", "user", "-G", "Ninja", *flags)
    call("cmake", "--build", "user", "--parallel", os.cpu_count())
    assert call("user/classify", DEMO / "shapes.onnx", "pixels.npy") == f"class {STAR}\n"


def check_runtimes(prefix: Path) -> None:
    call(prefix / "bin/smalti", "build", DEMO / "shapes.onnx", "-o", "shapes.smalti")
    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user CXX)
        find_package(smalti 0.1 REQUIRED)
        foreach(name runtime runtime_static)
          add_executable(${{name}} "{ROOT}/apps/examples/classify.cpp")
          target_link_libraries(${{name}} smalti::${{name}})
        endforeach()""")
    call("cmake", "-S", ".", "-B", "small", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", "small")
    for name in ("runtime", "runtime_static"):
        assert call(f"small/{name}", "shapes.smalti", "pixels.npy") == f"class {STAR}\n"
        check_needs_only_the_run_times(Path("small", name), prefix)


def check_pip(*arguments: object) -> None:
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "--no-compile", *arguments)
    assert call("venv/bin/python", "-c", CLASSIFY, DEMO / "shapes.onnx") == f"{STAR}\n"
    prefix = Path("venv").resolve()
    check_programs(prefix / "bin")
    check_needs_only_the_run_times(next(prefix.rglob("smalti/_native*.so")), prefix)
    assert list(prefix.rglob("smalti/py.typed"))


def test_the_archive() -> None:
    with tarfile.open(package("*.tar.xz")) as archive:
        archive.extractall("unpacked")
    (folder,) = Path("unpacked").iterdir()
    prefix = folder.rename("with a space").resolve()
    check_programs(prefix / "bin")
    for program in (prefix / "bin").iterdir():
        check_needs_only_the_run_times(program, prefix)
    check_consumer("find_package(smalti 0.1 REQUIRED)", f"-DCMAKE_PREFIX_PATH={prefix}")
    check_runtimes(prefix)


def test_the_wheel() -> None:
    check_pip(package("*.whl"))
    call("venv/bin/pip", "install", "--no-compile", f"{package('*.whl')}[text]")
    model = write_embedder(Path("embedder"))
    with running("venv/bin/smalti-text", "serve", model) as server:
        assert server.call("/v1/embeddings", {"model": "embedder", "input": "a"}).status == 200


def test_pip_from_git(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    for name, value in {"TMPDIR": str(tmp_path), "CC": "cc", "CXX": "c++"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CMAKE_ARGS", " ".join(options_of_the_build()))
    check_pip(f"git+{ROOT.as_uri()}", "--config-settings=build-dir=build")


def test_fetch_content(tmp_path: Path) -> None:
    commit = call("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    lines = f"""include(FetchContent)
        FetchContent_Declare(smalti GIT_REPOSITORY "{ROOT.as_uri()}" GIT_TAG {commit}
          SOURCE_DIR "{tmp_path}/smalti" BINARY_DIR "{tmp_path}/smalti/build"
          PATCH_COMMAND mkdir -p build)
        set(CMAKE_CXX_COMPILER_LAUNCHER env -C "{tmp_path}/smalti/build" ccache)
        FetchContent_MakeAvailable(smalti)
        unset(CMAKE_CXX_COMPILER_LAUNCHER)"""
    check_consumer(lines, *options_of_the_build())
