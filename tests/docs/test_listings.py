"""The pages' listings work when they are pasted. docs/internals/testing.md has the conventions."""

import ast
import contextlib
import functools
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from pages import PAGES, ROOT, Listing, each_page, listings_of, name_of, prose_of
from stand_ins import write_stand_ins

from tests.apps.server.harness import TEXT_COMMAND

BUILD = ROOT / "build"
LISTINGS = [listing for page in PAGES for listing in listings_of(page)]
SCRIPTS = [listing for listing in LISTINGS if listing.language in ("sh", "python")]

# What the C++ listings that are not whole files take for granted.
CONTEXT = """
#include <smalti/budget.h>
#include <smalti/kernel.h>
#include <smalti/quantize.h>
#include <smalti/saved.h>
#include <smalti/smalti.h>

#include <bit>
#include <cmath>
#include <cstdio>
#include <thread>
#include <utility>

struct Request { std::vector<smalti::Tensor> inputs, outputs; };
void reply(const Request&);

extern smalti::Options options;
extern smalti::Model model;
extern smalti::Session session;
extern std::vector<smalti::Tensor> inputs;
extern std::vector<Request> requests;
extern void *devicePointer, *cudaStream;
"""


def call(*words: object, given: str = "") -> str:
    done = subprocess.run(
        [str(word) for word in words], input=given, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, f"{given}\n{done.stdout}{done.stderr}"
    return done.stdout


def is_run(listing: Listing) -> bool:
    return listing in SCRIPTS and listing.directive is None


@pytest.fixture
def checkout(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Enters a scratch folder that looks like the top of a checkout that has been built."""
    for name in ["apps", "build", "engine", "models"]:
        (tmp_path / name).symlink_to(ROOT / name)
    write_stand_ins(tmp_path)
    (tmp_path / ".curlrc").write_text("fail\n")  # An HTTP error is then an exit status
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CURL_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv(
        "PATH", f"{BUILD / 'bin'}:{Path(sys.executable).parent}:{tmp_path}", prepend=":"
    )
    monkeypatch.setenv("PYTHONPATH", str(BUILD / "python"))
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(BUILD / "test-cache"))


@contextlib.contextmanager
def server(command: str) -> Iterator[str]:
    """Runs a listing that starts a server, but on a free port, and gives its address."""
    words = [*command.split(), "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"listening on http://([\d.:]+)", line) for line in process.stderr)
            listening = next(filter(None, found), None)
            assert listening, f"{command} ended"
            yield listening[1]
        finally:
            process.terminate()


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("page", sorted({it.page for it in SCRIPTS if is_run(it)}), ids=name_of)
def test_listings_run(page: Path) -> None:
    """A page's Python listings are one program, which runs after its shell listings."""
    if "\ncurl " in page.read_text() and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    address, program = "no-server.invalid", ""
    with contextlib.ExitStack() as stack:
        for listing in listings_of(page):
            code = listing.code.replace("localhost:8000", address)
            code = code.replace("smalti bench ", "smalti bench --seconds 0.01 ")
            if listing.directive == "save as":
                Path(listing.argument).write_text(code)
            elif not is_run(listing):
                continue
            elif code.startswith(("smalti-serve", "smalti-text serve")):
                address = stack.enter_context(server(code))
            elif listing.language == "sh":
                call("bash", "-euo", "pipefail", given=code)
            else:
                program += code
        if program:
            call(sys.executable, given=program)


def test_cpp_listings_compile() -> None:
    """Whole files are compiled alone, and the rest together, each in a scope of its own.

    A saved listing is left to its page's own command, and a quoted one to the build.
    """
    fragments = CONTEXT
    files = []
    for index, listing in enumerate(LISTINGS):
        if listing.language != "cpp" or listing.directive:
            continue
        code = f'\n#line {listing.line} "{name_of(listing.page)}"\n{listing.code}'
        if listing.code.startswith("#include"):
            files.append(code)
        elif "(Kernel& k)" in code:
            fragments += f"namespace listing{index} {{ using namespace smalti::tile; {code} }}\n"
        else:
            fragments += f"void listing{index}() {{ {code} }}\n"
    assert files and fragments != CONTEXT
    for code in [*files, fragments]:
        include = f"-I{ROOT / 'engine/include'}"
        call("c++", "-std=c++20", "-fsyntax-only", include, "-xc++", "-", given=code)


@functools.cache
def flags_of(command: str) -> set[str]:
    program, *words = command.split()
    start = TEXT_COMMAND if program == "smalti-text" else [BUILD / "bin" / program]
    helped = call("env", f"PYTHONPATH={BUILD / 'python'}", *start, *words, "--help")
    return set(re.findall(r"--[\w-]+", helped))


def test_scripts_name_real_flags_and_modules() -> None:
    """This is all that checks the listings that are not run."""
    for listing in SCRIPTS:
        if listing.language == "python":
            ast.parse(listing.code, listing.place)
            continue
        call("bash", "-n", given=listing.code)
        code = re.sub(r"\\\n|#.*", "", listing.code)
        for command, rest in re.findall(r"\b(smalti-serve|smalti(?:-text)? [a-z]+) (.*)", code):
            assert {*re.findall(r"--[\w-]+", rest)} <= flags_of(command), listing.place
        for module in re.findall(r"-m ((?:models|tests)\.[\w.]+)", code):
            path = ROOT / module.replace(".", "/")
            assert (path / "__main__.py").exists() or path.with_suffix(".py").exists(), module


def test_the_reference_has_every_flag() -> None:
    commands = re.findall(r"^  ([a-z]+) ", call(BUILD / "bin/smalti", "--help"), re.MULTILINE)
    assert "run" in commands
    flags = flags_of("smalti-serve").union(*(flags_of(f"smalti {it}") for it in commands))
    flags |= flags_of("smalti-text serve") | flags_of("smalti-text chat")
    reference = "".join(page.read_text() for page in PAGES if page.parent.name == "reference")
    assert not flags - {*re.findall(r"--[\w-]+", reference)}


@each_page
def test_listings_are_marked_so_that_they_are_checked(page: Path) -> None:
    assert not re.search(r"```|\n\n {4}", prose_of(page)), "a listing is indented or not closed"
    for listing in listings_of(page):
        assert listing.language in ("sh", "python", "cpp", "cmake", "text"), listing.place
        assert listing.directive in (None, "not run", "save as", "quoted from"), listing.place
        if listing.directive == "quoted from":
            assert listing.code in (ROOT / listing.argument).read_text(), listing.place
