"""Embeddings and reranking, beside ONNX Runtime on one text at a time."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import smalti
from smalti.text import ModelOptions
from smalti.text._models.load import load_models
from tests.apps.server.harness import Server, serving_text
from tests.apps.text.encoders import LENGTH, WIDTH, write_embedder, write_reranker
from tests.apps.text.vocabularies import word_piece, write_json

TEXTS = ["a", "Glass tiles", "a floor of small stones.", "gold", "tiles"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("encoders")
    write_embedder(folder / "embedder")
    write_reranker(folder / "reranker")
    return folder


@pytest.fixture(scope="module")
def server(folder: Path) -> Iterator[Server]:
    with serving_text(f"an/embedder={folder}/embedder", f"reranker={folder}/reranker") as started:
        yield started


@pytest.fixture
def client(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-", max_retries=0)


def expected(folder: Path, *texts: str, output: int = 0) -> np.ndarray:
    encoding = word_piece().encode(*texts)
    feed = {"input_ids": encoding.ids, "token_type_ids": encoding.type_ids}
    feed["attention_mask"] = encoding.attention_mask
    session = onnxruntime.InferenceSession(next(folder.rglob("*.onnx")))
    return session.run(None, {name: np.array([it]) for name, it in feed.items()})[output][0]


def unit(row: np.ndarray) -> np.ndarray:
    return row / np.linalg.norm(row)


def embed_here(folder: Path, **options: object) -> np.ndarray:
    (model,) = load_models([str(folder)], ModelOptions(device="cpu", **options)).values()
    return asyncio.run(model.embed(TEXTS[:2]))[0]


def test_lists_the_models(client: openai.OpenAI) -> None:
    assert [it.id for it in client.models.list()] == ["an/embedder", "reranker"]
    assert client.models.retrieve("an/embedder").max_model_len == LENGTH
    with pytest.raises(openai.NotFoundError, match="there is an/embedder, reranker"):
        client.models.retrieve("other")


@pytest.mark.parametrize("form", [openai.omit, "float"], ids=["base64", "float"])
def test_embeds_texts_of_unequal_lengths(client: openai.OpenAI, folder: Path, form: str) -> None:
    answer = client.embeddings.create(model="an/embedder", input=TEXTS, encoding_format=form)
    rows = [unit(expected(folder / "embedder", text).mean(0)) for text in TEXTS]
    np.testing.assert_allclose([it.embedding for it in answer.data], rows, atol=1e-5)
    assert [it.index for it in answer.data] == list(range(len(TEXTS)))
    assert answer.usage.prompt_tokens == sum(len(word_piece().encode(it)) for it in TEXTS)


def test_embeds_tokens_and_to_fewer_dimensions(client: openai.OpenAI, folder: Path) -> None:
    tokens = word_piece().encode("gold").ids
    (answer,) = client.embeddings.create(model="an/embedder", input=tokens, dimensions=3).data
    row = expected(folder / "embedder", "gold").mean(0)
    np.testing.assert_allclose(answer.embedding, unit(row[:3]), atol=1e-5)


def test_concurrent_requests_get_their_own_rows(client: openai.OpenAI, folder: Path) -> None:
    def embed(text: str) -> list[float]:
        return client.embeddings.create(model="an/embedder", input=text).data[0].embedding

    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(embed, TEXTS * 8))
    wanted = [unit(expected(folder / "embedder", text).mean(0)) for text in TEXTS]
    np.testing.assert_allclose(rows, wanted * 8, atol=1e-5)


def test_reranks(server: Server, folder: Path) -> None:
    scores = [1 / (1 + np.exp(-expected(folder / "reranker", "art", it)[0])) for it in TEXTS]
    request = {"model": "reranker", "query": "art", "documents": TEXTS}
    results = server.call("/v1/rerank", request).json["results"]
    assert [it["index"] for it in results] == list(np.argsort(scores)[::-1])
    for it in results:
        assert it["relevance_score"] == pytest.approx(scores[it["index"]], abs=1e-5)
        assert it["document"] == {"text": TEXTS[it["index"]]}
    best = server.call("/v1/rerank", request | {"top_n": 1, "return_documents": False}).json
    assert [it.keys() for it in best["results"]] == [{"index", "relevance_score"}]


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"input": "a " * LENGTH}, 400, f"{LENGTH + 2} tokens, and the model takes {LENGTH}"),
        ({"input": "a " * 1_000_000}, 400, "2000000 characters"),
        ({"input": []}, 400, "input: List should have at least 1 item"),
        ({"input": ["a"] * 2049}, 400, "at most 2048"),
        ({"input": [[1, 1000]]}, 400, "outside the vocabulary"),
        ({"input": [[-1]]}, 400, "outside the vocabulary"),
        ({"input": ["a", 1.5]}, 400, "input[1]: "),
        ({"input": "\ud800"}, 400, "not valid JSON"),
        ({"input": None}, 400, "input: Field required"),
        ({"dimensions": WIDTH + 1}, 400, f"the model has {WIDTH}"),
        ({"encoding_format": "int8"}, 400, "encoding_format"),
        ({"truncate": True}, 400, 'the parameter "truncate" is not supported'),
        ({"model": "reranker"}, 400, "answers at /v1/rerank"),
        ({"model": "other"}, 404, 'no model "other"'),
    ],
)
def test_refuses_bad_requests(server: Server, changes: dict, status: int, words: str) -> None:
    request = {"model": "an/embedder", "input": "a"} | changes
    assert server.call("/v1/embeddings", request).refuses(status, words)


def test_refuses_bodies_that_are_not_objects(server: Server) -> None:
    assert server.call("/v1/embeddings", [1]).refuses(400, "the body: Input should be an object")
    assert server.call("/v1/embeddings", b"\xff").refuses(400, "not valid JSON")
    assert server.call("/v1/embeddings", b"{}", {"Content-Encoding": "gzip"}).refuses(415, "")


def test_prometheus_reads_the_metrics(server: Server, client: openai.OpenAI) -> None:
    before = server.metric("request_seconds_count")
    client.embeddings.create(model="an/embedder", input="a")
    families = text_string_to_metric_families(server.call("/metrics").body.decode())
    assert {"smalti_responses", "smalti_requests"} <= {it.name for it in families}
    assert server.metric("request_seconds_count") == before + 1


def test_limits_the_queue(folder: Path) -> None:
    request = {"model": "m", "input": ["a " * 90] * 512, "encoding_format": "base64"}
    with serving_text(f"m={folder}/embedder", "--max-queue", 1) as server:
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda _: server.call("/v1/embeddings", request), range(6)))
        refused = [it for it in answers if it.status != 200]
        assert 1 <= len(refused) <= 5
        assert all(it.refuses(429, "1 requests already wait") for it in refused)
        assert server.call("/v1/embeddings", request | {"input": "a"}).status == 200


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda it: it[0]),
        ({"pooling_mode_max_tokens": True}, lambda it: it.max(0)),
        ({"pooling_mode": "lasttoken"}, lambda it: it[-1]),
    ],
    ids=["cls", "max", "last"],
)
def test_pools_as_the_model_says(tmp_path: Path, config: dict, pool: object) -> None:
    write_embedder(tmp_path, config, ("Transformer", "Pooling"))
    rows = [pool(expected(tmp_path, text)) for text in TEXTS[:2]]
    np.testing.assert_allclose(embed_here(tmp_path), rows, atol=1e-5)


def test_takes_the_graphs_own_embedding_and_the_default_prompt(tmp_path: Path) -> None:
    write_embedder(tmp_path, None, ("Transformer", "Pooling", "Dense"), pools_itself=True)
    prompts = {"prompts": {"query": "find "}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    rows = [expected(tmp_path, f"find {text}", output=1) for text in TEXTS[:2]]
    np.testing.assert_allclose(embed_here(tmp_path), rows, atol=1e-5)


def test_does_not_guess_how_to_pool(tmp_path: Path) -> None:
    write_embedder(tmp_path, None, ())
    with pytest.raises(smalti.InvalidInput, match="give --pooling"):
        embed_here(tmp_path)
    rows = [unit(expected(tmp_path, text)[0]) for text in TEXTS[:2]]
    np.testing.assert_allclose(embed_here(tmp_path, pooling="cls"), rows, atol=1e-5)


def test_refuses_what_it_would_compute_wrongly(tmp_path: Path) -> None:
    two = {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}
    for folder, words in (
        (write_embedder(tmp_path / "a", None, ("Transformer", "Pooling", "Dense")), "Dense"),
        (write_embedder(tmp_path / "b", two), r"cls_token\+max_tokens"),
        (write_reranker(tmp_path / "c", labels=2), r"a reranker gives \[batch, 1\]"),
    ):
        with pytest.raises(smalti.Unsupported, match=words):
            embed_here(folder)
