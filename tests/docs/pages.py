"""The documentation's pages, and the listings in them."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

LISTING = re.compile(
    r"^(?:<!-- (?P<directive>[^:\n]+): (?P<argument>[^\n]+) -->\n)?"
    r"```(?P<language>\w*)\n(?P<code>.*?)^```$",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Listing:
    page: Path
    line: int  # Of its first line of code
    language: str
    code: str
    directive: str | None  # From the comment before it: see docs/internals/testing.md
    argument: str | None

    @property
    def place(self) -> str:
        return f"{name_of(self.page)}:{self.line}"


def name_of(page: Path) -> str:
    return str(page.relative_to(ROOT))


def listings_of(page: Path) -> list[Listing]:
    text = page.read_text()
    return [
        Listing(page, text.count("\n", 0, found.start("code")) + 1, **found.groupdict())
        for found in LISTING.finditer(text)
    ]


def prose_of(page: Path) -> str:
    return LISTING.sub("", page.read_text())


each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)
