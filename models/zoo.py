"""Fetches or exports networks into ONNX test folders, with ONNX Runtime's outputs.

python -m models.zoo resnet18 bert-random        prints each folder, for `smalti verify`
python -m models.zoo --weightless bert-random    writes the weightless graph alone
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import onnx
from onnx import numpy_helper

from models import calibration, catalog, reference, weightless
from models.samples import make_inputs

# The batch and length of each data set. Every batch of several sequences is padded.
TOKEN_SIZES = [(1, 128), (3, 37), (1, 7), (2, 200)]
SIGNAL_SIZES = [(1, 0), (2, 0)]


def weightless_graph(architecture: str, folder: Path = catalog.WEIGHTLESS) -> Path:
    """The path of an architecture's weightless graph, exported first if the folder lacks it."""
    path = folder / f"{architecture}.onnx"
    if not path.exists():
        from models import export  # needs PyTorch

        model = export.export_untrained(architecture)
        weightless.strip(model)
        calibration.calibrate(model)
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
    return path


def refilled(architecture: str, folder: Path = catalog.WEIGHTLESS) -> onnx.ModelProto:
    model = onnx.load(weightless_graph(architecture, folder))
    weightless.refill(model)
    return model


def published(name: str) -> onnx.ModelProto:
    network = catalog.PUBLISHED[name]
    if network.repository is None or network.onnx_file is None:
        from models import export  # needs PyTorch

        return export.export_trained(network)
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download(network.repository, network.onnx_file))


def write_test_folder(model: onnx.ModelProto, folder: Path) -> None:
    """Writes model.onnx and its data sets. The folder appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    takes_tokens = any(value.name == "input_ids" for value in model.graph.input)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
        staged = Path(staging) / folder.name
        staged.mkdir()
        onnx.save(model, staged / "model.onnx")
        session = reference.open_session(staged / "model.onnx")
        for number, (batch, length) in enumerate(TOKEN_SIZES if takes_tokens else SIGNAL_SIZES):
            data_set = staged / f"test_data_set_{number}"
            data_set.mkdir()
            inputs = make_inputs(model.graph, batch, length, padded=True)
            for kind, tensors in (("input", inputs), ("output", reference.run(session, inputs))):
                for index, (name, array) in enumerate(tensors.items()):
                    tensor = numpy_helper.from_array(array, name)
                    onnx.save_tensor(tensor, data_set / f"{kind}_{index}.pb")
        shutil.move(staged, folder)


def fetch(name: str, models: Path = catalog.MODELS, graphs: Path = catalog.WEIGHTLESS) -> Path:
    """The test folder of one of `catalog.NAMES`, made first if it is missing."""
    folder = models / name
    if not folder.exists():
        if name in catalog.PUBLISHED:
            model = published(name)
        else:
            model = refilled(name.removesuffix(catalog.RANDOM_SUFFIX), graphs)
        write_test_folder(model, folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="+", choices=catalog.NAMES, metavar="NAME", help=", ".join(catalog.NAMES)
    )
    parser.add_argument("--weightless", action="store_true", help="write no test folder")
    parser.add_argument("--models", type=Path, default=catalog.MODELS, help="of test folders")
    parser.add_argument(
        "--graphs", type=Path, default=catalog.WEIGHTLESS, help="folder of weightless graphs"
    )
    args = parser.parse_args()
    if args.weightless and any(name in catalog.PUBLISHED for name in args.names):
        parser.error(f"--weightless takes the names that end in {catalog.RANDOM_SUFFIX}")
    try:
        for name in args.names:
            if args.weightless:
                print(weightless_graph(name.removesuffix(catalog.RANDOM_SUFFIX), args.graphs))
            else:
                print(fetch(name, args.models, args.graphs), flush=True)
    except ModuleNotFoundError as error:
        parser.exit(2, f"{error}: install requirements-export.txt to export networks\n")


if __name__ == "__main__":
    main()
