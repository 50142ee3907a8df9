"""--deterministic, and decoders that start from a saved engine."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import smalti
from smalti.text import ModelOptions, create_app
from tests.apps.server.harness import (
    ROOT,
    TEXT_COMMAND,
    Server,
    environment_of,
    running,
    serving_text,
)
from tests.apps.text.decoders import greedy, write_decoder
from tests.apps.text.encoders import write_embedder

SIZES = "--context-length=96", "--cache-tokens=256", "--max-sequences=3", "--max-step-tokens=16"


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = write_decoder(tmp_path_factory.mktemp("decoder"))
    words = "build", folder / "model.onnx", "-o", folder / "model.smalti", "--device", "cpu"
    command = [ROOT / "build/bin/smalti", *words, "--generator", *SIZES]
    subprocess.run(command, env=environment_of(), check=True)
    return folder


def logprobs_of(server: Server, prompt: list[int]) -> list[float]:
    request = {"model": "m", "prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 0}
    answer = server.call("/v1/completions", request | {"ignore_eos": True})
    return answer.json["choices"][0]["logprobs"]["token_logprobs"]


def test_serves_a_folder_that_has_only_the_engine(saved: Path, tmp_path: Path) -> None:
    folder = shutil.copytree(saved, tmp_path / "m", ignore=shutil.ignore_patterns("*.onnx"))
    command = "env", f"PYTHONPATH={ROOT}/build/python", *TEXT_COMMAND, "serve", f"m={folder}"
    with running(*command, cache=tmp_path / "cache") as server:
        assert server.call("/v1/models/m").json["max_model_len"] == 96
        expected = [row.max() for row in greedy(saved, [40, 41, 42], 6)[1]]
        assert logprobs_of(server, [40, 41, 42]) == pytest.approx(expected, abs=1e-4)
        assert "from the saved engine" in server.log()
        assert "afresh" not in server.log()
    assert not any(it.is_file() for it in (tmp_path / "cache").rglob("*"))


def test_chats_with_the_engines_sizes(saved: Path) -> None:
    command = [*TEXT_COMMAND, "chat", saved / "model.smalti", "--device", "cpu"]
    done = subprocess.run(
        command, input="Hi\n", env=environment_of(), capture_output=True, text=True, check=True
    )
    assert "Bye!" in done.stdout
    assert "up to 96 tokens" in done.stderr
    assert "afresh" not in done.stderr


def test_refuses_other_sizes_than_the_engines(saved: Path) -> None:
    options = ModelOptions(device="cpu", context_length=64)
    with pytest.raises(smalti.InvalidInput, match="leave out --context-length"):
        create_app([str(saved)], options)
    assert callable(create_app([str(saved / "model.onnx")], options))
    with pytest.raises(smalti.InvalidInput, match="drop --max-sequences"):
        create_app([str(saved / "model.onnx")], ModelOptions(deterministic=True, max_sequences=2))


def test_refuses_an_encoders_engine(tmp_path: Path) -> None:
    (write_embedder(tmp_path) / "onnx/model.smalti").touch()
    with pytest.raises(smalti.Unsupported, match="only a decoder"):
        create_app([str(tmp_path / "onnx/model.smalti")])


def test_deterministic_answers_have_the_same_bits_alone_and_in_a_crowd(
    saved: Path, tmp_path: Path
) -> None:
    models = f"m={saved}/model.onnx", f"e={write_embedder(tmp_path)}"
    with serving_text(*models, "--deterministic") as server, ThreadPoolExecutor(12) as pool:

        def ask(size: int) -> object:
            texts = {"model": "e", "input": "glass " * (size % 7 + 1)}
            embeddings = server.call("/v1/embeddings", texts).json["data"]
            return logprobs_of(server, list(range(40, 40 + size))), embeddings

        sizes = range(1, 48, 4)
        assert list(map(ask, sizes)) == list(pool.map(ask, sizes))
        assert server.metric("prefix_hit_tokens_total") == 0
        assert server.metric("steps_total") >= 2 * len(sizes) * 6
