"""Finding a model's files, and what the command says when it cannot."""

import fnmatch
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import pytest

import smalti
from smalti.text import ModelOptions, create_app
from smalti.text._models.folder import open_folder
from smalti.text._models.load import load_models
from tests.apps.server.harness import TEXT_COMMAND, environment_of
from tests.apps.text.decoders import END, LENGTH, write_decoder
from tests.apps.text.encoders import write_embedder, write_reranker
from tests.apps.text.vocabularies import write_json

CPU = ModelOptions(device="cpu")


def touch(folder: Path, *names: str) -> None:
    for name in names:
        write_json(folder / name, {})


def test_finds_each_exporters_file(tmp_path: Path) -> None:
    touch(tmp_path, "config.json", "onnx/model.onnx", "onnx/model_q4.onnx", "decoder.onnx")
    assert open_folder(str(tmp_path)).onnx == tmp_path / "onnx/model.onnx"
    named = open_folder(f"{tmp_path}/onnx/model_q4.onnx")
    assert named.find("config.json") == tmp_path / "config.json"
    write_json(tmp_path / "genai_config.json", {"model": {"decoder": {"filename": "decoder.onnx"}}})
    folder = open_folder(str(tmp_path))
    assert (folder.onnx.name, folder.task()) == ("decoder.onnx", "generate")


def test_downloads_one_onnx_file_and_its_data(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    wanted = {"config.json", "1_Pooling/config.json", "onnx/model.onnx", "onnx/model.onnx_data"}
    small = {"onnx/model_q4.onnx", "onnx/model_q4.onnx.data"}

    def download(repository: str, allow_patterns: list[str]) -> str:
        assert repository == "owner/model"
        for pattern in allow_patterns:
            touch(tmp_path, *fnmatch.filter([*wanted, *small, "model.safetensors"], pattern))
        return str(tmp_path)

    def downloaded() -> set[str]:
        return {str(it.relative_to(tmp_path)) for it in tmp_path.rglob("*.*")}

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert open_folder("owner/model").onnx == tmp_path / "onnx/model.onnx"
    assert downloaded() == wanted
    assert open_folder("owner/model/onnx/model_q4.onnx").onnx.name == "model_q4.onnx"
    assert downloaded() == wanted | small
    with pytest.raises(smalti.InvalidInput, match=r"owner/model has no other\.onnx"):
        open_folder("owner/model/other.onnx")


def test_reads_files_as_windows_saves_them(tmp_path: Path) -> None:
    for path in write_embedder(tmp_path).rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert callable(create_app([str(tmp_path)], CPU))


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("config.json", b"{", r"config\.json is not JSON"),
        ("config.json", b"[]", "holds a list"),
        ("config.json", b"\xff\xfe{\0}\0", "is not UTF-8"),
        ("tokenizer.json", b"{}", "is not a tokenizer"),
        ("tokenizer.json", None, r"has no tokenizer\.json"),
        ("onnx/model.onnx", b"version https://git-lfs", r"model\.onnx"),
    ],
)
def test_names_the_file_that_is_wrong(
    tmp_path: Path, name: str, contents: bytes | None, words: str
) -> None:
    path = write_embedder(tmp_path) / name
    path.unlink()
    if contents:
        path.write_bytes(contents)
    with pytest.raises(smalti.InvalidInput, match=words):
        create_app([str(tmp_path)], CPU)


def test_the_command_says_what_is_wrong(tmp_path: Path) -> None:
    shutil.rmtree(write_embedder(tmp_path / "weights") / "onnx")
    write_reranker(tmp_path / "classifier", labels=2)
    (tmp_path / "token").write_text("two words")
    for arguments, status, words in (
        (["weights"], 2, "export onnx --task feature-extraction --model weights FOLDER"),
        (["./absent"], 2, "not a folder, a file, or a Hub name"),
        (["owner/absent"], 2, "the Hub did not give it"),
        (["a=weights", "a=classifier"], 2, 'two models are named "a"'),
        (["weights", "--token-file", "token"], 2, "one word of ASCII"),
        (["classifier", "--device", "cpu"], 3, "a reranker gives"),
    ):
        done = subprocess.run(
            [*TEXT_COMMAND, "serve", "--port", "0", *arguments],
            cwd=tmp_path,
            env=environment_of() | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode, words in done.stderr) == (status, True), done.stderr
        assert "Traceback" not in done.stderr


def test_takes_a_decoders_settings_from_onnxruntime_genais_file(tmp_path: Path) -> None:
    write_decoder(tmp_path)
    for name in "config.json", "generation_config.json":
        (tmp_path / name).unlink()
    about = {"context_length": LENGTH, "eos_token_id": END}
    search = {"do_sample": True, "top_k": 5, "temperature": 0.5, "num_beams": 1}
    write_json(tmp_path / "genai_config.json", {"model": about, "search": search})
    (model,) = load_models([str(tmp_path)], CPU).values()
    assert model.context_length == LENGTH
    assert model.sampling == smalti.Sampling(top_k=5, temperature=0.5)
    assert END in model.vocabulary.guide.eos_tokens
