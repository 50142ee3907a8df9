"""A program that lays out the standard library's types differently does not link."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
LIBRARIES = sorted(
    path for ending in ("so", "a") for path in ROOT.glob(f"build/lib/libsmalti*.{ending}")
)
# Only the last of these has a type in its signature that such a setting would rename.
CALLS = {
    "a function": "int main() { return smalti::version().empty(); }",
    "a method": "int main(int, char** it) { return ((smalti::Model*)it)->inputs().size(); }",
    "a constructor": "int main() { return smalti::Tensor({}, {1}).elements() - 1; }",
}
SETTINGS = {
    "compiled_with_GLIBCXX_USE_CXX11_ABI_0": ["c++", "-D_GLIBCXX_USE_CXX11_ABI=0"],
    "compiled_with_GLIBCXX_DEBUG": ["c++", "-D_GLIBCXX_DEBUG"],
    "compiled_with_libcxx": ["clang++-22", "-stdlib=libc++"],
}
HEADERS = sorted((ROOT / "engine/include/smalti").glob("*.h"))


def run(*words: object, source: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run([*map(str, words)], input=source, capture_output=True, text=True)


def compile_into(path: Path, compiler: list[str], source: str) -> Path:
    flags = "-std=c++20", "-ffunction-sections", "-fdata-sections", f"-I{ROOT}/engine/include"
    compiled = run(*compiler, *flags, "-xc++", "-c", "-", "-o", path, source=source)
    assert compiled.returncode == 0, compiled.stderr
    return path


def link(compiler: list[str], program: Path, library: Path) -> subprocess.CompletedProcess[str]:
    flags = "-Wl,--gc-sections", f"-Wl,-rpath,{library.parent}"
    return run(*compiler, program, library, *flags, "-o", program.with_suffix(""))


@pytest.mark.parametrize("call", CALLS)
def test_the_usual_settings_link(call: str, tmp_path: Path) -> None:
    program = compile_into(tmp_path / "a.o", ["c++"], f"#include <smalti/smalti.h>\n{CALLS[call]}")
    assert LIBRARIES
    for library in LIBRARIES:
        linked = link(["c++"], program, library)
        assert linked.returncode == 0, linked.stderr


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("cause", SETTINGS)
def test_another_abi_fails_to_link_and_says_why(cause: str, call: str, tmp_path: Path) -> None:
    compiler = SETTINGS[cause]
    probe = "-xc++", "-fsyntax-only", "-"
    if not shutil.which(compiler[0]) or run(*compiler, *probe, source="#include <version>").stderr:
        pytest.skip(f"{' '.join(compiler)} is not installed")
    # Every header, since a declaration that lacks the tag would not even compile.
    includes = "".join(f"#include <smalti/{header.name}>\n" for header in HEADERS)
    program = compile_into(tmp_path / "a.o", compiler, includes + CALLS[call])
    assert LIBRARIES
    for library in LIBRARIES:
        linked = link(compiler, program, library)
        assert linked.returncode != 0
        assert f"[abi:{cause}]" in linked.stderr
