"""The folders show the pipeline: each includes only what comes before it."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = {
    "ops": "support types expr graph reference library",
    "importers": "files script onnx onnx_writer",
    "codegen": "target kernel tile llvm backends templates",
    "engine": "support tensors images devices runtime compiler tools include generation api",
}
ORDER = [f"{top}/{name}/" for top, names in LAYERS.items() for name in names.split()]
RUNTIME = ("engine/support/", "engine/images/", "engine/devices/", "engine/runtime/")
# What a folder may not use, although it comes earlier.
FORBIDDEN = [
    (("codegen/",), ("importers/",)),
    (RUNTIME, ("importers/onnx", "codegen/templates/", "codegen/backends/compile.h")),
    (
        ("codegen/backends/gpu/",),
        tuple(f"codegen/backends/{v}/" for v in ("nvidia", "amd", "spirv")),
    ),
    (("apps/", "engine/include/"), tuple(f"{top}/" for top in LAYERS)),
]
MOST_MODULES = 24
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for top in (*LAYERS, "apps")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".h", ".cpp")
}
INCLUDES = [
    (source, header)
    for source, text in SOURCES.items()
    for header in re.findall(r'^#include "([^"]+)"', text, re.MULTILINE)
    if header in SOURCES
]


def rank(path):
    return [*(path.startswith(folder) for folder in ORDER), path.startswith("apps/")].index(True)


def test_no_include_points_back():
    assert len(INCLUDES) > len(SOURCES)
    assert [pair for pair in INCLUDES if rank(pair[1]) > rank(pair[0])] == []


def test_folders_keep_clear_of_what_they_must_work_without():
    for users, used in FORBIDDEN:
        assert [p for p in INCLUDES if p[0].startswith(users) and p[1].startswith(used)] == []


def test_a_folder_is_small_and_has_one_entry_point_beside_its_subfolders():
    modules = {}
    for source in SOURCES:
        modules.setdefault(Path(source).parent, set()).add(Path(source).stem)
    for folder, names in modules.items():
        has_subfolders = any(folder in other.parents for other in modules)
        assert len(names) <= (1 if has_subfolders else MOST_MODULES), folder


def test_no_header_has_a_using_directive():
    headers = [path for path in SOURCES if path.endswith(".h")]
    assert [path for path in headers if "using namespace" in SOURCES[path]] == []


def test_the_library_starts_threads_in_one_place():
    starts = re.compile(r"std::j?thread\b(?!::id|&)|std::async|pthread_create")
    library = [path for path in SOURCES if not path.startswith("apps/")]
    assert {Path(path).stem for path in library if starts.search(SOURCES[path])} == {"thread"}


def test_only_nvidias_own_code_names_its_instructions():
    own = ("codegen/backends/nvidia/", "codegen/target/", "codegen/llvm/llvm_target.cpp")
    # CU_JIT_INPUT_PTX is a name in the driver's API.
    words = re.compile(r"(?<!_)PTX|[Pp]tx|(?i:wgmma|setmaxnreg|compute capabilit)")
    named = [path for path, text in SOURCES.items() if words.search(text)]
    assert [path for path in named if not path.startswith(own)] == []
