"""Real models behind smalti-text, beside transformers."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import openai
import pydantic
import pytest

from tests.apps.server.harness import Server, serving_text
from tests.models.test_networks import fetch

pytestmark = pytest.mark.full

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDER_AS_ONNX = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Smalti are tiles of coloured glass.",
    "Rain",
    "Ravenna's mosaics, in Italy, are old. " * 9,
]


def settings_of(repository: str, folder: Path) -> Path:
    snapshot = huggingface_hub.snapshot_download(repository, allow_patterns=["*.json"])
    return shutil.copytree(snapshot, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def export_reranker(path: Path) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    feed = transformers.AutoTokenizer.from_pretrained(RERANKER)(
        TEXTS, padding=True, return_tensors="pt"
    )
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        model, kwargs=dict(feed), dynamic_shapes=dict.fromkeys(feed, free), verbose=False
    )
    onnx.save(program.model_proto, path)


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    folder = tmp_path_factory.mktemp("real")
    for name, repository, entry in (
        ("chat", CHAT, "smollm2"),
        ("embed", EMBEDDER, "all-MiniLM-L6-v2"),
    ):
        model = fetch(entry) / "model.onnx"
        (settings_of(repository, folder / name) / "model.onnx").symlink_to(model)
    export_reranker(settings_of(RERANKER, folder / "rerank") / "model.onnx")
    models = [f"{name}={folder / name}" for name in ("chat", "embed", "rerank")]
    # So small a cache that concurrent requests preempt one another.
    with serving_text(*models, "--cache-tokens", 160) as started:
        yield started


@pytest.fixture
def client(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-", max_retries=0)


def test_chats_as_transformers_does(server: Server, client: openai.OpenAI) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    peer = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float)
    questions = ["What is a mosaic?", "Say hello in Japanese: こんにちは 🙂", "What is 2 + 2?"]
    chats = [[{"role": "user", "content": question}] for question in questions]

    def expected(messages: list[dict]) -> tuple[str, int, int]:
        feed = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        length = feed["input_ids"].shape[1]
        reply = peer.generate(**feed, max_new_tokens=40, do_sample=False)[0, length:]
        return tokenizer.decode(reply, skip_special_tokens=True), length, len(reply)

    def streamed(messages: list[dict]) -> tuple[str, int, int]:
        *chunks, last = client.chat.completions.create(
            model="chat",
            messages=messages,
            temperature=0,
            max_tokens=40,
            stream=True,
            stream_options={"include_usage": True},
        )
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        return text, last.usage.prompt_tokens, last.usage.completion_tokens

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(streamed, chats * 4)) == list(map(expected, chats)) * 4
    assert server.metric("preemptions_total") > 0
    assert server.metric("prefix_hit_tokens_total") > 0


def test_fills_in_a_schema(client: openai.OpenAI) -> None:
    class Capital(pydantic.BaseModel):
        capital: str

    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    answer = client.chat.completions.parse(
        model="chat", messages=messages, temperature=0, response_format=Capital
    )
    assert "Paris" in answer.choices[0].message.parsed.capital


def test_embeds_as_transformers_does(client: openai.OpenAI) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    peer = transformers.AutoModel.from_pretrained(EMBEDDER)
    states = [peer(**tokenizer(it, return_tensors="pt"))[0][0].detach().numpy() for it in TEXTS]
    means = [it.mean(0) / np.linalg.norm(it.mean(0)) for it in states]
    rows = [it.embedding for it in client.embeddings.create(model="embed", input=TEXTS).data]
    np.testing.assert_allclose(rows, means, atol=1e-5)
    with serving_text(EMBEDDER_AS_ONNX, "--pooling", "mean") as from_the_hub:
        answer = from_the_hub.call("/v1/embeddings", {"model": EMBEDDER_AS_ONNX, "input": TEXTS})
    np.testing.assert_allclose([it["embedding"] for it in answer.json["data"]], means, atol=1e-5)


def test_reranks_as_transformers_does(server: Server) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    query = "What are smalti made of?"
    feeds = [tokenizer(query, text, return_tensors="pt") for text in TEXTS]
    scores = [peer(**feed).logits.sigmoid().item() for feed in feeds]
    answer = server.call("/v1/rerank", {"model": "rerank", "query": query, "documents": TEXTS})
    results = answer.json["results"]
    assert results[0]["index"] == 0
    ours = {it["index"]: it["relevance_score"] for it in results}
    assert ours == pytest.approx(dict(enumerate(scores)), rel=1e-3)
