"""The version_policy of Triton's config.pbtxt."""

import subprocess
from pathlib import Path

import pytest

from tests.apps.server.harness import PROGRAM, serving, tensor, write_models

OTHER_FIELDS = """
# version_policy { all {} } is a comment
name: "version_policy { \\" #"
parameters [ { key: 'version_policy' value < string_value: "}" > } ]
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1 ] } ]
"""


def repository(folder: Path, configs: dict[str, bytes]) -> Path:
    """Versions 1, 2 and 10 of each model, which add their number."""
    for name, config in configs.items():
        add = "(float[1] x) => (float[1] y) <float n = {%d}> { y = Add(x, n) }"
        write_models(folder, {f"{name}/{number}/model": add % number for number in (1, 2, 10)})
        (folder / name / "config.pbtxt").write_bytes(config)
    return folder


def test_obeys_the_policy(tmp_path: Path) -> None:
    first = "version_policy: { specific: { versions: [1] } }\r\n"
    cases = [
        (OTHER_FIELDS.encode(), [1, 2, 10]),
        (b"version_policy: { all: {} }", [1, 2, 10]),
        (b"version_policy { latest {} }", [10]),
        (b"version_policy { latest { num_versions: 2 } }", [2, 10]),
        (b"version_policy <specific <versions: 2 versions: 1>>;", [1, 2]),
        ((OTHER_FIELDS + first + OTHER_FIELDS).encode(), [1]),
        (first.encode("utf-8-sig"), [1]),
        (first.encode("utf-16"), [1]),
    ]
    folder = repository(tmp_path, {f"m{k}": config for k, (config, _) in enumerate(cases)})
    write_models(folder, {"m7/11/model": "a version that is left out is not even loaded"})
    with serving(folder) as server:
        for k, (config, versions) in enumerate(cases):
            assert server.call(f"/v2/models/m{k}").json["versions"] == list(map(str, versions))
            assert server.infer(f"m{k}", tensor([0], [1])).data == versions[-1:], config
        assert server.infer("m7/versions/2", tensor([0], [1])).refuses(404, "no version")
        assert "m7 version 2: left out by the version_policy" in server.log()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("version_policy { specific { versions: [1, 3] } }", "names version 3"),
        ("version_policy { specific { versions: [-1] } }", "must be one of"),
        ("version_policy { specific {} }", "must be one of"),
        ("version_policy { newest {} }", "must be one of"),
        ("version_policy { all {} latest {} }", "must be one of"),
        ("version_policy { all {} } version_policy { latest {} }", "must be one of"),
        ("version_policy", "must be one of"),
        ("input { version_policy { all {} }", "do not pair"),
        ('name: "m version_policy { all {} }', "do not pair"),
    ],
)
def test_refuses_a_policy_that_it_cannot_obey(tmp_path: Path, config: str, words: str) -> None:
    command = [PROGRAM, repository(tmp_path, {"m": config.encode()}), "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, "config.pbtxt" in done.stderr, words in done.stderr) == (2, True, True)
