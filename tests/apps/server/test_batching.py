"""Requests are joined where that is proved to change nothing, and only there."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.apps.server.harness import LOOK_UP, TWICE, Answer, Server, serving, tensor, write_models

# A batch of four leaves at once, and no smaller one within the test.
FOURS = ("--max-batch", 4, "--batch-delay-us", 10_000_000)


def at_once(server: Server, model: str, requests: list[list[dict]]) -> list[Answer]:
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda inputs: server.infer(model, *inputs), requests))


def test_joins_requests_whose_other_dimensions_agree(tmp_path: Path) -> None:
    shapes = [(1, 2), (1, 3), (2, 2), (3, 3), (1, 2), (9, 2)]
    inputs = [tensor([10 * k + i for i in range(a * b)], [a, b]) for k, (a, b) in enumerate(shapes)]
    with serving(write_models(tmp_path, {"twice": TWICE}), *FOURS) as server:
        answers = at_once(server, "twice", [[given] for given in inputs])
        statistics = server.statistics("twice")
    for given, answer in zip(inputs, answers, strict=True):
        assert answer.data == [2 * value for value in given["data"]]
        assert answer.json["outputs"][0]["shape"] == given["shape"]
    assert (statistics["execution_count"], statistics["inference_count"]) == (3, 17)


def test_a_bad_request_fails_alone(tmp_path: Path) -> None:
    with serving(write_models(tmp_path, {"m": LOOK_UP}), *FOURS) as server:
        *good, bad = at_once(server, "m", [[tensor([i], [1], "INT64")] for i in (0, 1, 3, 99)])
        assert server.statistics("m")["inference_stats"]["fail"]["count"] == 1
    assert [answer.data for answer in good] == [[10], [11], [13]]
    assert bad.refuses(400, "out of range")


def test_two_wrong_row_counts_do_not_make_a_right_one(tmp_path: Path) -> None:
    add = "(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"
    requests = [
        [tensor([1] * a, [a], name="a"), tensor([1] * b, [b], name="b")]
        for a, b in [(2, 3), (3, 2)]
    ]
    with serving(write_models(tmp_path, {"m": add}), "--batch-delay-us", 10_000_000) as server:
        assert [answer.status for answer in at_once(server, "m", requests)] == [400, 400]


def test_dynamic_quantisation_is_not_batched(tmp_path: Path) -> None:
    model = "(float[n,2] x) => (uint8[n,2] y) { y, scale, zero = DynamicQuantizeLinear(x) }"
    with serving(write_models(tmp_path, {"m": model}), *FOURS) as server:
        answers = at_once(server, "m", [[tensor([0, 255 * 4**k], [1, 2])] for k in range(4)])
        assert server.statistics("m")["execution_count"] == 4
    assert [answer.data for answer in answers] == [[0, 255]] * 4


def test_a_lone_request_leaves_after_the_delay(tmp_path: Path) -> None:
    with serving(write_models(tmp_path, {"m": TWICE}), "--batch-delay-us", 20_000) as server:
        assert server.infer("m", tensor([1], [1, 1])).data == [2]
        assert server.statistics("m")["inference_stats"]["queue"]["ns"] >= 20_000_000


def test_a_batch_keeps_within_the_limits_on_shapes(tmp_path: Path) -> None:
    flags = "--shape", "m/x=1..4x2", "--max-compilations", 0, "--workers", 2, "--device", "cpu,cpu"
    with serving(write_models(tmp_path, {"m": TWICE}), *flags) as server:
        configuration = server.call("/v2/models/m/config").json
        answers = at_once(server, "m", [[tensor([k, 1], [1, 2])] for k in range(16)])
    assert [answer.data for answer in answers] == [[2 * k, 2] for k in range(16)]
    # The device is given twice, as two GPUs would be.
    assert (configuration["max_batch_size"], configuration["instance_group"][0]["count"]) == (4, 4)
