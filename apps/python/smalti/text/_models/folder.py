"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from smalti._errors import InvalidInput, Unsupported

Task = Literal["generate", "embed", "rerank"]

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+\.onnx))?")
_USUAL_FILES = "model.onnx", "onnx/model.onnx"
_OPTIMUM_TASKS = {
    "generate": "text-generation-with-past",
    "embed": "feature-extraction",
    "rerank": "text-classification",
}


def read_text(path: Path) -> str:
    """Without a byte order mark, and with any line ends as newlines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8") from None


def _read_json(path: Path, kind: type) -> Any:  # noqa: ANN401
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{path} is not JSON: {error}") from None
    if not isinstance(value, kind):
        raise InvalidInput(f"{path} holds a {type(value).__name__}, and not a {kind.__name__}")
    return value


@dataclass(frozen=True)
class Folder:
    name: str
    """What the user called it."""
    onnx: Path
    """It may be absent if there is an `engine`."""
    root: Path
    """Where a file is looked for if it is not beside `onnx`."""
    engine: Path | None = None
    """A decoder's saved engine, which runs in place of `onnx`."""

    def find(self, name: str) -> Path | None:
        places = self.onnx.parent / name, self.root / name
        return next((path for path in places if path.is_file()), None)

    def settings(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.find(name)
        return _read_json(path, dict) if path else {}

    def modules(self) -> list[dict[str, Any]]:
        """The steps that Sentence Transformers takes from text to an embedding."""
        path = self.find("modules.json")
        return _read_json(path, list) if path else []

    def declared_length(self) -> int | None:
        """The most tokens that the model's files say that it takes."""
        config = self.settings("config.json")
        config = config.get("text_config") or config
        lengths = [config.get("max_position_embeddings"), config.get("n_positions")]
        lengths.append(self.settings("genai_config.json").get("model", {}).get("context_length"))
        return min(filter(None, lengths), default=None)

    def task(self) -> Task:
        config = self.settings("config.json")
        if config.get("is_encoder_decoder"):
            raise Unsupported(f"{self.name} is an encoder-decoder, which smalti.text does not run")
        head = "".join(config.get("architectures") or [])
        if head.endswith("ForSequenceClassification"):
            return "rerank"
        if self.modules():
            return "embed"
        if self.find("genai_config.json") or head.endswith(("ForCausalLM", "LMHeadModel")):
            return "generate"
        if not config:
            raise InvalidInput(
                f"{self.name} has no config.json, genai_config.json or modules.json to say what "
                "kind of model it is"
            )
        return "embed"


def open_folder(model: str) -> Folder:
    """`model` is a folder, a name on the Hub, an ONNX file in either, or a saved engine."""
    path = Path(model).expanduser().absolute()
    if path.is_file():
        if path.suffix not in (".onnx", ".smalti"):
            raise InvalidInput(f"{model} is neither a folder nor an .onnx or .smalti file")
        root = path.parents[1] if path.parent.name == "onnx" else path.parent
        engine = path if path.suffix == ".smalti" else None
        return Folder(model, path.with_suffix(".onnx"), root, engine)
    if path.is_dir():
        return _choose_file(model, path, fetch=lambda _: None)
    hub = _HUB_NAME.fullmatch(model)
    if not hub or hub["repository"].endswith(".onnx"):
        raise InvalidInput(f"{model} is not a folder, a file, or a Hub name such as owner/model")

    def download(*patterns: str) -> Path:
        try:
            return Path(
                huggingface_hub.snapshot_download(hub["repository"], allow_patterns=list(patterns))
            )
        except (OSError, HFValidationError) as error:
            message = f"{model} is not a folder, and the Hub did not give it: {error}"
            raise InvalidInput(message) from None

    def fetch(file: str) -> None:
        download(f"{file}*", f"{file.removesuffix('.onnx')}.data")  # With its external data

    root = download("*.json", "*.jinja")
    if not hub["file"]:
        return _choose_file(model, root, fetch)
    fetch(hub["file"])
    if not (root / hub["file"]).is_file():
        raise InvalidInput(f"{hub['repository']} has no {hub['file']}")
    return Folder(model, root / hub["file"], root)


def _choose_file(model: str, root: Path, fetch: Callable[[str], None]) -> Folder:
    genai = root / "genai_config.json"
    decoder = _read_json(genai, dict).get("model", {}).get("decoder", {}) if genai.exists() else {}
    names = [decoder["filename"]] if "filename" in decoder else _USUAL_FILES
    for name in names:
        engine = (root / name).with_suffix(".smalti")
        saved = Folder(model, root / name, root, engine)
        if engine.is_file() and saved.task() == "generate":
            return saved
        fetch(name)
        if (root / name).is_file():
            return Folder(model, root / name, root)
    message = f"{model} has no {' or '.join(names)}. If its ONNX file has another name, give that: "
    message += f"{model.rstrip('/')}/FILE.onnx."
    if (root / "config.json").exists():
        task = Folder(model, root / names[0], root).task()
        # Without that library, Optimum leaves the pooling out.
        pooling = " sentence-transformers" if task == "embed" else ""
        message += (
            " If it has none, export it in another environment, and give the new folder:\n"
            f"    pip install 'optimum-onnx[onnxruntime]'{pooling}\n"
            f"    optimum-cli export onnx --task {_OPTIMUM_TASKS[task]} "
            f"--model {shlex.quote(model)} FOLDER"
        )
    raise InvalidInput(message)
