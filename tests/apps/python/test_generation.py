"""smalti.Generator, on a small random decoder, beside ONNX Runtime."""

import itertools
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest

import smalti
from models import reference
from tests.apps.python.small_models import DEMO

VOCABULARY, POSITIONS = 96, 64
GREEDY = smalti.Sampling(temperature=0)
DECODER = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (int64[b,n] input_ids, int64[b,t] attention_mask, float[b,1,p,16] past_k,
         float[b,1,p,16] past_v) => (float[b,n,96] logits, float[b,1,t,16] k, float[b,1,t,16] v)
<int64[1] one = {1}, int64 second = {1}> {
  x = Gather(embeddings, input_ids)
  qkv = MatMul(x, projection)
  lengths = ReduceSum(attention_mask, one)
  lasts = Sub(lengths, one)
  lasts32 = Cast<to = 6>(lasts)
  shape = Shape(attention_mask)
  total = Gather(shape, second)
  total32 = Cast<to = 6>(total)
  mixed, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1>(
      qkv, "", "", past_k, past_v, lasts32, total32, cosines, sines)
  y = Add(x, mixed)
  logits = MatMul(y, head)
}"""


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    decoder = onnx.parser.parse_model(DECODER)
    random = np.random.default_rng(0)
    shapes = {"embeddings": (VOCABULARY, 32), "projection": (32, 64), "head": (32, VOCABULARY)}
    for name, shape in (shapes | {"cosines": (POSITIONS, 8), "sines": (POSITIONS, 8)}).items():
        weights = random.normal(0, 0.5, shape).astype(np.float32)
        decoder.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    path = tmp_path_factory.mktemp("decoder") / "model.onnx"
    onnx.save(decoder, path)
    return path


def load(model: Path, **limits: Any) -> smalti.Generator:  # noqa: ANN401
    usual = {"cache_tokens": 128, "page_tokens": 4, "max_sequences": 16, "max_step_tokens": 16}
    return smalti.Generator(model, device="cpu", **usual | limits)


@pytest.fixture
def generator(model: Path) -> Iterator[smalti.Generator]:
    with load(model) as it:
        yield it


def events_of(generator: smalti.Generator, *requests: int) -> list[list[smalti.TokenEvent]]:
    events = defaultdict(list)
    while not all(events[it] and events[it][-1].finish_reason for it in requests):
        batch = generator.wait(60)
        assert batch
        for event in batch:
            events[event.request].append(event)
    return [events[it] for it in requests]


def tokens_of(generator: smalti.Generator, *requests: int) -> list[list[int | None]]:
    return [[event.token for event in events] for events in events_of(generator, *requests)]


def unused_tokens(texts: list[list[int]]) -> list[int]:
    """With a stop token, a generator does not know a request's length, and so may preempt it."""
    used = {token for text in texts for token in text}
    return [next(it for it in itertools.count() if it not in used)]


@pytest.mark.parametrize("step_tokens", [7, 100])
def test_64_requests_get_onnx_runtimes_tokens(model: Path, step_tokens: int) -> None:
    generator = load(model, max_step_tokens=step_tokens)
    random = np.random.default_rng(1)
    starts = random.integers(VOCABULARY, size=(3, 9))
    prompts = [[*starts[i % 3], *random.integers(VOCABULARY, size=i % 20)] for i in range(64)]
    peer = reference.open_session(model)
    expected = [reference.greedy(peer, it, 30) for it in prompts]
    requests = [
        generator.submit(np.array(it), GREEDY, max_tokens=30, stop_tokens=unused_tokens([text]))
        for it, text in zip(prompts, expected, strict=True)
    ]
    assert tokens_of(generator, *requests) == expected
    totals = generator.statistics()
    assert totals.preemptions > 0
    assert totals.prefix_hit_tokens > 0
    assert totals.prompt_tokens == sum(map(len, prompts))
    assert totals.generated_tokens == 64 * 30
    assert totals[:4] == (0, 0, 0, 32)


def test_a_sequence_ends_at_a_stop_token_or_the_context(generator: smalti.Generator) -> None:
    assert (generator.context_length, generator.vocabulary_size) == (POSITIONS, VOCABULARY)
    (events,) = events_of(generator, generator.submit([1, 2], GREEDY))
    assert [it.finish_reason for it in events] == [None] * (POSITIONS - 3) + ["length"]
    tokens = [it.token for it in events]
    (stopped,) = events_of(generator, generator.submit([1, 2], GREEDY, stop_tokens={tokens[5]}))
    assert [it.token for it in stopped] == tokens[: tokens.index(tokens[5]) + 1]
    assert stopped[-1][2:] == (None, [], "stop", None)


def test_a_seed_decides_the_tokens_whatever_else_runs(generator: smalti.Generator) -> None:
    def submit(seed: int | None) -> int:
        sampling = smalti.Sampling(top_p=0.95, frequency_penalty=0.5, seed=seed)
        return generator.submit([3], sampling, max_tokens=40)

    (alone,) = tokens_of(generator, submit(-1))
    *others, among = tokens_of(generator, *map(submit, [1, 2, None, None, 2**64 - 1]))
    assert among == alone
    assert len({tuple(it) for it in [alone, *others]}) == 5


def test_draws_follow_the_reported_probabilities(generator: smalti.Generator) -> None:
    count = 1000
    options = {"max_tokens": 1, "logprobs": 3}
    requests = [
        generator.submit([7], smalti.Sampling(top_k=3, seed=seed), **options)
        for seed in range(count)
    ]
    events = [it[0] for it in events_of(generator, *requests)]
    top = dict(events[0].top_logprobs)
    assert all(it.logprob == pytest.approx(top[it.token], abs=1e-5) for it in events)
    shares = np.exp(list(top.values())) / np.exp(list(top.values())).sum()
    drawn = np.array([sum(it.token == token for it in events) for token in top])
    assert np.all(abs(drawn - count * shares) < 4 * np.sqrt(count * shares * (1 - shares)))


def test_a_penalty_forbids_repeats(generator: smalti.Generator) -> None:
    plain, varied = tokens_of(
        generator,
        generator.submit([4], GREEDY),
        generator.submit([4], smalti.Sampling(temperature=0, presence_penalty=1e4)),
    )
    assert len(set(plain)) < len(set(varied)) == POSITIONS - 1


def test_each_token_of_a_masked_request_waits_for_its_mask(generator: smalti.Generator) -> None:
    request = generator.submit([1, 2, 3], masked=True)
    for token in (95, 31, 0):
        assert generator.wait(0.02) == []
        mask = np.zeros(3, np.uint32)
        mask[token // 32] = 1 << token % 32
        generator.set_mask(request, mask.view(np.int32) if token else b"\1\0\0\0")
        assert [it.token for it in generator.wait(60)] == [token]
    for bad in (bytes(12) + b"\1\0\0\0", b"", b"\1", np.ones(3)):
        with pytest.raises(smalti.InvalidInput, match="mask"):
            generator.set_mask(request, bad)
    assert generator.statistics().pages_used == 2
    generator.cancel(request)
    generator.cancel(request)
    generator.set_mask(request, b"\1\0\0\0")
    assert generator.wait(0) == [(request, None, None, [], "cancelled", None)]
    assert generator.statistics().pages_used == 0


def test_overload_and_closing(model: Path) -> None:
    generator = load(model, max_sequences=1, max_waiting=1)
    requests = [generator.submit([1], masked=True) for _ in range(2)]
    with pytest.raises(smalti.Overloaded):
        generator.submit([1])
    threading.Timer(0.1, generator.close).start()
    assert [(it.request, it.finish_reason) for it in generator.wait()] == [
        (it, "cancelled") for it in requests
    ]
    assert generator.wait() == []
    with pytest.raises(smalti.InvalidInput, match="closed"):
        generator.submit([1])


def test_bad_requests_are_refused(generator: smalti.Generator) -> None:
    with pytest.raises(smalti.PromptTooLong, match=r"64 tokens.*room for 63"):
        generator.submit([1] * POSITIONS)
    bad_samplings = {
        "temperature": {"temperature": float("nan")},
        "top-k": {"top_k": -1},
        "top_k is 1.5": {"top_k": 1.5},
        "top-p": {"top_p": 0},
        "min-p": {"min_p": 2},
        "repetition": {"repetition_penalty": 0},
        "presence": {"presence_penalty": 1e39},
    }
    for message, request in {
        "no tokens": {"prompt": []},
        "prompt is 96": {"prompt": [96]},
        "prompt is -1": {"prompt": [-1]},
        "integer of 32 bits": {"prompt": [2**32]},
        "stop token is 96": {"stop_tokens": [96]},
        "at least 1": {"max_tokens": 0},
        "from 0 to 20": {"logprobs": 21},
        **{text: {"sampling": smalti.Sampling(**it)} for text, it in bad_samplings.items()},
    }.items():
        with pytest.raises(smalti.InvalidInput, match=message):
            generator.submit(**{"prompt": [1]} | request)
    assert generator.statistics().steps == 0


def test_bad_models_and_limits_are_refused(model: Path) -> None:
    with pytest.raises(smalti.Unsupported, match=r"shapes\.onnx: a decoder needs"):
        load(DEMO)
    for message, limits in {
        "power of two": {"page_tokens": 3},
        "cannot hold one context": {"cache_tokens": 63},
        "the model takes 64": {"context_length": 65},
        "sequences": {"max_sequences": 0},
    }.items():
        with pytest.raises(smalti.InvalidInput, match=message):
            load(model, **limits)


def test_a_signal_interrupts_a_wait(generator: smalti.Generator) -> None:
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            generator.wait()
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_forked_child_gets_an_error(model: Path) -> None:
    generator = load(model)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        refused = False
        try:
            generator.wait()
        except smalti.Unsupported:
            refused = True
        finally:
            del generator
            os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(tokens_of(generator, generator.submit([1], max_tokens=2))[0]) == 2
