import re
from collections.abc import Iterable

from smalti._errors import InvalidInput
from smalti.text._models.decoder import Decoder
from smalti.text._models.embedder import Embedder
from smalti.text._models.folder import open_folder
from smalti.text._models.options import ModelOptions
from smalti.text._models.reranker import Reranker

Model = Decoder | Embedder | Reranker


def load_models(specifications: Iterable[str], options: ModelOptions) -> dict[str, Model]:
    """Each is MODEL or NAME=MODEL. A model's name is otherwise MODEL as it is written."""
    sources: dict[str, str] = {}
    for text in specifications:
        named = re.fullmatch(r"(\w[\w./:-]*)=(.+)", text)
        name, source = named.groups() if named else (text.rstrip("/"), text)
        if name in sources:
            raise InvalidInput(f'two models are named "{name}": give one as NAME=MODEL')
        sources[name] = source
    folders = {name: open_folder(source) for name, source in sources.items()}
    kinds: dict[str, type[Model]] = {"generate": Decoder, "embed": Embedder, "rerank": Reranker}
    return {name: kinds[it.task()](it, options) for name, it in folders.items()}
