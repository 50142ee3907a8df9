import resource
from collections.abc import Iterator
from pathlib import Path

import pytest

from models.benchmark import large_graphs


@pytest.fixture
def small_stack() -> Iterator[None]:
    """A sixteenth of the usual one, for every thread of the processes that start meanwhile."""
    usual = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (512 << 10, usual[1]))
    yield
    resource.setrlimit(resource.RLIMIT_STACK, usual)


@pytest.mark.usefixtures("small_stack")
@pytest.mark.parametrize("nodes", [5000, pytest.param(50000, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", large_graphs.KINDS)
def test_a_large_graph_needs_no_deep_stack(
    kind: str, nodes: int, binary: Path, tmp_path: Path
) -> None:
    if kind in (
        "varied",
        "growing",
    ):  # Each of their kernels is compiled, and the stack is no deeper
        nodes //= 10
    command, expected = large_graphs.prepare(kind, nodes, tmp_path, binary)
    assert command.error(expected) <= large_graphs.TOLERANCE
