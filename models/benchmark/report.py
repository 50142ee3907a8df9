"""The benchmark's results, as rows of a Markdown table."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass
class Result:
    case: str
    measured_peers: dict[str, float] = field(default_factory=dict)
    recorded_peers: dict[str, float] = field(default_factory=dict)
    error: float | None = None  # relative L2, against ONNX Runtime
    figures: dict[str, float] = field(default_factory=dict)  # of `smalti bench --json`
    failure: str | None = None

    @property
    def speedup(self) -> float | None:
        """Over the best peer. A wrong answer has none."""
        peers = self.recorded_peers | self.measured_peers
        if self.failure or not peers:
            return None
        return min(peers.values()) / self.figures["median_ms"]


def header(peers: tuple[str, ...]) -> str:
    titles = ["case", "Smalti ms", *peers, "speedup", "error", "kernels", "arena MB", "compile s"]
    return _line(titles) + "\n" + _line(["-" * 23] + ["-" * 10 + ":"] * (len(titles) - 1))


def row(result: Result, peers: tuple[str, ...]) -> str:
    def peer_cell(peer: str) -> str:
        if peer in result.measured_peers:
            return _number(result.measured_peers[peer], "{:.3f}")
        return _number(result.recorded_peers.get(peer), "{:.3f} (r)")

    arena = result.figures.get("arena_bytes")
    return _line(
        [
            result.case,
            _number(result.figures.get("median_ms"), "{:.3f}"),
            *map(peer_cell, peers),
            "FAILED" if result.failure else _number(result.speedup, "{:.2f}x"),
            _number(result.error, "{:.1e}"),
            _number(result.figures.get("kernels"), "{}"),
            _number(None if arena is None else arena / 1e6, "{:.1f}"),
            _number(result.figures.get("compile_s"), "{:.1f}"),
        ]
    )


def summary(results: list[Result], recorded_on: str, late: Collection[str] = ()) -> str:
    """`late` names the cases whose mean is also given apart."""
    lines = [f"{result.case}: {result.failure}" for result in results if result.failure]
    groups = {
        "Geometric mean speedup": results,
        "Of the late third": [result for result in results if result.case in late],
    }
    for title, group in groups.items():
        if speedups := [result.speedup for result in group if result.speedup is not None]:
            mean = statistics.geometric_mean(speedups)
            lines.append(f"{title}: {mean:.2f}x ({len(speedups)} of {len(group)} cases)")
    if any(result.recorded_peers.keys() - result.measured_peers.keys() for result in results):
        lines.append(f"(r): not measured in this run, but recorded on {recorded_on}")
    return "\n".join(lines)


def _number(value: float | None, pattern: str) -> str:
    return "" if value is None else pattern.format(value)


def _line(cells: list[str]) -> str:
    return "| " + " | ".join([cells[0].ljust(23), *(cell.rjust(11) for cell in cells[1:])]) + " |"
