"""smalti.Generator on what onnxruntime-genai and Optimum export, beside ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import smalti
from models import exporters, reference, zoo
from models.benchmark.llama_cpp import onnx_runtimes_logprobs
from tests.apps.python.test_generation import GREEDY, tokens_of, unused_tokens

pytestmark = pytest.mark.full

REQUESTS, ALONE = 64, 8
PAGED, PRUNED, WINDOWED = "use_paged_attention=true", "prune_lm_head=true", "windowed_kv_cache=true"
SYSTEM_PROMPTS = [
    "You are a helpful assistant. Answer briefly, politely and in plain English, without lists.",
    "You are a poet. Reply to everything with a short verse about the sea and the sky above it.",
]


def fetch(*export: str) -> Path:
    try:
        return exporters.fetch(*export)
    except zoo.DownloadError as error:
        pytest.skip(str(error))


def onnx_runtimes_tokens(folder: Path, prompts: list[list[int]], count: int) -> list[list[int]]:
    settings = folder / "genai_config.json"
    size = (
        json.loads(settings.read_text())["model"]["decoder"]["head_size"]
        if settings.exists()
        else 0
    )
    peer = reference.open_session(folder / "model.onnx")
    return [reference.greedy(peer, it, count, size) for it in prompts]


def check_greedy_text(folder: Path, prompts: list[list[int]], count: int, **limits: int) -> None:
    expected = onnx_runtimes_tokens(folder, prompts, count)
    assert len({token for text in expected for token in text}) > 200
    assert np.mean([len(set(text)) for text in expected]) > count / 2

    with smalti.Generator(folder / "model.onnx", device="cpu", **limits) as generator:
        for prompt, text in zip(prompts[:ALONE], expected, strict=False):
            assert tokens_of(generator, generator.submit(prompt, GREEDY, max_tokens=count)) == [
                text
            ]
        before = generator.statistics()
        stop = unused_tokens(expected)
        requests = [
            generator.submit(it, GREEDY, max_tokens=count, stop_tokens=stop) for it in prompts
        ]
        assert tokens_of(generator, *requests) == expected
        assert generator.statistics().preemptions > before.preemptions
        assert generator.statistics().prefix_hit_tokens > before.prefix_hit_tokens


@pytest.mark.parametrize("exporter", exporters.PACKAGES)
def test_smollm2_says_what_onnx_runtime_does(exporter: str) -> None:
    from tokenizers import Tokenizer

    folder = fetch(exporter, "smollm2")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sentences = Path(exporters.__file__).with_name("sentences.txt").read_text().splitlines()
    chats = [
        f"<|im_start|>system\n{SYSTEM_PROMPTS[i % 2]}<|im_end|>\n"
        f"<|im_start|>user\n{sentences[i]}<|im_end|>\n<|im_start|>assistant\n"
        for i in range(REQUESTS)
    ]
    prompts = [tokenizer.encode(it).ids for it in chats]
    check_greedy_text(
        folder, prompts, 24, context_length=256, cache_tokens=2048, max_step_tokens=128
    )


def random_prompts() -> list[list[int]]:
    random = np.random.default_rng(0)
    starts = random.integers(exporters.VOCABULARY, size=(3, 9)).tolist()
    ends = [random.integers(exporters.VOCABULARY, size=1 + i % 20) for i in range(REQUESTS)]
    return [starts[i % 3] + end.tolist() for i, end in enumerate(ends)]


def greedy_tokens(model: Path) -> list[list[int | None]]:
    """One request at a time, so that steps have the same sizes, and logits the same last bits."""
    with smalti.Generator(model, device="cpu", max_sequences=1, max_step_tokens=16) as generator:
        requests = [generator.submit(it, GREEDY, max_tokens=24) for it in random_prompts()]
        return tokens_of(generator, *requests)


@pytest.mark.parametrize(
    "export",
    # Neither exporter takes every architecture.
    [("genai", name) for name in exporters.RANDOM if name != "gemma3_text"]
    + [("genai", "gpt_oss", "int4")]
    + [("optimum", name) for name in exporters.RANDOM if name != "gpt_oss"],
    ids="-".join,
)
def test_a_random_model_gives_onnx_runtimes_tokens(export: tuple[str, ...]) -> None:
    limits = {"context_length": 64, "cache_tokens": 1024, "page_tokens": 4, "max_step_tokens": 64}
    check_greedy_text(fetch(*export), random_prompts(), 24, **limits)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_a_windowed_cache_gives_the_tokens_of_a_whole_one(name: str) -> None:
    windowed = fetch("genai", name, "fp32", "cpu", WINDOWED) / "model.onnx"
    assert b"sliding_window_cache" in windowed.read_bytes()
    assert greedy_tokens(windowed) == onnx_runtimes_tokens(
        fetch("genai", name), random_prompts(), 24
    )


@pytest.mark.parametrize(
    "export",
    [
        ("llama", PAGED),
        ("phi", PAGED),
        ("qwen3", PAGED, PRUNED),
        ("gemma2", PAGED, PRUNED, WINDOWED),
        ("gpt_oss", PAGED, PRUNED, WINDOWED),
    ],
    ids="-".join,
)
def test_a_paged_export_gives_the_ordinary_ones_tokens(export: tuple[str, ...]) -> None:
    """Such exports are only for CUDA and in 16 bits, and ONNX Runtime's CPU cannot run them."""
    name, *options = export
    paged = fetch("genai", name, "fp16", "cuda", *options) / "model.onnx"
    assert b"PagedAttention" in paged.read_bytes()
    expected = greedy_tokens(fetch("genai", name, "fp16", "cuda") / "model.onnx")
    assert len({token for text in expected for token in text}) > 200
    assert greedy_tokens(paged) == expected


def test_qwen3s_cuda_export_is_close_to_its_float32_one() -> None:
    """Its norms are inputs of GroupQueryAttention, which ONNX Runtime's CPU refuses."""
    half = fetch("genai", "qwen3", "fp16", "cuda") / "model.onnx"
    assert any(len(it.input) == 16 and it.input[15] for it in onnx.load(half).graph.node)
    peer = reference.open_session(fetch("genai", "qwen3") / "model.onnx")
    prompt = random_prompts()[19]
    inputs = {"input_ids": np.array([prompt]), "attention_mask": np.ones((1, len(prompt)), int)}
    empty = np.zeros((1, 2, 0, exporters.RANDOM["qwen3"]["head_dim"]), np.float32)
    past = {it.name: empty for it in peer.get_inputs() if it.name not in inputs}
    logits = peer.run(["logits"], inputs | past)[0][0]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    with smalti.Generator(half, device="cpu", max_sequences=4, max_step_tokens=16) as generator:
        for length in range(1, len(prompt) + 1):
            generator.submit(prompt[:length], GREEDY, max_tokens=1, logprobs=20)
            tokens, logprobs = zip(*generator.wait(60)[0].top_logprobs, strict=True)
            assert reference.relative_l2(np.array(logprobs), expected[length - 1, tokens]) < 1e-2


def test_smollm2_in_four_bits_rounds_activations_only_if_it_asks_to() -> None:
    """At accuracy level 4, by about as much as ONNX Runtime does."""
    from tokenizers import Tokenizer

    exact = fetch("genai", "smollm2", "int4")
    rounding = fetch("genai", "smollm2", "int4", "cpu", "accuracy_level=4")
    text = Path(exporters.__file__).with_name("sentences.txt").read_text()
    prompt = Tokenizer.from_file(str(exact / "tokenizer.json")).encode(text).ids[:100]
    expected = onnx_runtimes_logprobs(exact, prompt)

    def errors_of(folder: Path) -> tuple[float, float]:
        with smalti.Generator(folder / "model.onnx", device="cpu", max_step_tokens=64) as generator:
            generator.submit(prompt, GREEDY, max_tokens=1, logprobs=20)
            tokens, ours = map(np.array, zip(*generator.wait(60)[0].top_logprobs, strict=True))
        theirs = onnx_runtimes_logprobs(folder, prompt)[tokens]
        return (
            reference.relative_l2(ours, expected[tokens]),
            reference.relative_l2(theirs, expected[tokens]),
        )

    assert errors_of(exact)[0] < 1e-4
    ours, theirs = errors_of(rounding)
    assert 1e-3 < ours < 2 * theirs


def test_a_session_keeps_the_kv_cache_of_experts_with_sinks() -> None:
    folder, prompt = fetch("genai", "gpt_oss"), random_prompts()[5]
    state = {"past_key_values.*": "present.*"}
    session = smalti.InferenceSession(folder / "model.onnx", device="cpu", state=state)
    text: list[int] = []
    while len(text) < 24:
        mask = np.ones((1, len(prompt + text)), np.int64)
        feed = {"input_ids": np.array([text[-1:] or prompt]), "attention_mask": mask}
        text.append(int(session.run(["logits"], feed)[0][0, -1].argmax()))
    assert [text] == onnx_runtimes_tokens(folder, [prompt], 24)
