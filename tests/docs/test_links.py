"""What the pages point at exists: other pages, their headings, and source files."""

import re
from pathlib import Path

from pages import PAGES, ROOT, each_page, name_of, prose_of

FOLDERS = ["apps", "cmake", "codegen", "docs", "engine", "importers", "models", "ops", "tests"]
SOURCES = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
# Each with a slash in front, so that any end of a path can be looked for.
SOURCE_NAMES = [f"/{name_of(path)}" for path in SOURCES]


def links_of(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in links]


def anchors_of(page: Path) -> set[str]:
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_missing_source(word: str) -> bool:
    """A path from the top of the tree must exist, and so must any C++ file, in some folder."""
    if re.search(r"[A-Z]{4}|[<>$]", word) and not word.endswith(".md"):
        return False  # It has a placeholder, such as NAME
    if "/" in word and word.partition("/")[0] in FOLDERS:
        return not any(ROOT.glob(word.rstrip("/")))
    if re.fullmatch(r"[\w/]+\.(cpp|h|py)", word) and word != "cuda.h":
        return not any(name.endswith(f"/{word}") for name in SOURCE_NAMES)
    return False


@each_page
def test_links_resolve(page: Path) -> None:
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert not broken


@each_page
def test_source_paths_exist(page: Path) -> None:
    saved = re.findall(r"<!-- save as: (\S+) -->", page.read_text())
    words = [word for span in re.findall(r"`([^`]+)`", prose_of(page)) for word in span.split()]
    assert not [word for word in words if word not in saved and is_missing_source(word)]


def test_every_page_is_in_a_table_of_pages() -> None:
    tables = [ROOT / "README.md", ROOT / "docs/internals/README.md"]
    listed = {file for table in tables for file, _ in links_of(table)}
    assert not {*PAGES} - {*listed, ROOT / "README.md"}
