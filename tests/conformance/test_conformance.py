"""Every node test of ONNX passes, or is in exceptions.txt and behaves as it says."""

import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from models.command import DEFAULT_BINARY
from tests.conformance import node_tests

DEVICE = os.environ.get("SMALTI_TEST_DEVICE", "cpu")
UNSUPPORTED = 3
Verify = Callable[..., tuple[set[int], dict[str, str]]]
BINARY = Path(os.environ.get("SMALTI_BINARY", DEFAULT_BINARY)).resolve()


def verifier(binary: Path, device: str, cache: Path) -> Verify:
    """Runs cases on all cores. Gives the exit statuses, and the message of each failed case."""
    node_tests.generate()

    def run_shard(arguments: list[str]) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [binary, "verify", "--device", device, *arguments],
            cwd=node_tests.FOLDER,
            env=os.environ | {"SMALTI_CACHE_DIR": str(cache)},
            stdout=subprocess.PIPE,
            text=True,
            timeout=1800,
        )

    def run(names: list[str], *flags: str) -> tuple[set[int], dict[str, str]]:
        count = min(len(names), len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(count) as pool:
            shards = list(pool.map(run_shard, [[*flags, *names[k::count]] for k in range(count)]))
        lines = [line for shard in shards for line in shard.stdout.splitlines()]
        failures = [line.removeprefix("FAIL ") for line in lines if line.startswith("FAIL ")]
        return {shard.returncode for shard in shards}, dict(f.split(": ", 1) for f in failures)

    return run


@pytest.fixture
def verify(tmp_path: Path) -> Verify:
    return verifier(BINARY, DEVICE, tmp_path)


def test_the_cases_pass_at_onnxs_tolerances(verify: Verify) -> None:
    names = [name for name in node_tests.generate() if name not in node_tests.EXCEPTED]
    for cache in ("empty", "warm"):
        assert verify(names, "--rtol=1e-3", "--atol=1e-7") == ({0}, {}), cache


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942", "gfx1100"])
def test_the_cases_pass_on_an_emulated_gpu(target: str, tmp_path: Path) -> None:
    emulated = verifier(BINARY.with_name("smalti_emulated"), target, tmp_path)
    test_the_cases_pass_at_onnxs_tolerances(emulated)


@pytest.mark.parametrize("name", node_tests.ROUNDED)
def test_a_rounded_case_is_within_its_tolerance(verify: Verify, name: str) -> None:
    assert verify([name], node_tests.ROUNDED[name].split()[0]) == ({0}, {})


@pytest.mark.parametrize("name", node_tests.DIFFERING)
def test_a_differing_case_is_within_its_error(verify: Verify, name: str) -> None:
    _, failures = verify([name])
    error = failures[name].rpartition("relative L2 error ")[2]
    assert float(error) <= float(node_tests.DIFFERING[name].split()[0])


@pytest.mark.parametrize("name", node_tests.RANDOM)
def test_a_random_case_differs_only_in_its_values(verify: Verify, name: str) -> None:
    _, failures = verify([name])
    assert all(" differs in " in message for message in failures.values())


def test_the_refused_cases_are_refused_for_their_reason(verify: Verify) -> None:
    statuses, failures = verify(list(node_tests.REFUSED))
    assert failures.keys() == node_tests.REFUSED.keys()
    assert {n: text for n, text in failures.items() if node_tests.REFUSED[n] not in text} == {}
    assert statuses == {UNSUPPORTED}


def test_the_table_of_operators_is_up_to_date() -> None:
    assert node_tests.PAGE.read_text().endswith(node_tests.MARKER + node_tests.operator_table())
