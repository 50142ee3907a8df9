from pathlib import Path

import numpy as np

from models import reference
from models.command import Smalti
from models.demo import shapes

DEMO = Path(shapes.__file__).parent
LABELS = (DEMO / "labels.txt").read_text().split()


def test_the_model_knows_its_labels() -> None:
    session = reference.open_session(DEMO / "shapes.onnx")
    random = np.random.default_rng(1)
    correct = []
    for name in LABELS * 25:
        outputs = reference.run(session, {"image": shapes.draw(name, 32, random)[None]})
        correct.append(LABELS[outputs["probabilities"].argmax()] == name)
    assert np.mean(correct) > 0.95


def test_smalti_calls_the_sample_a_star(binary: Path, tmp_path: Path) -> None:
    smalti = Smalti(binary, DEMO / "shapes.onnx", {"image": DEMO / "sample.png"})
    printed = smalti.call("run", "--labels", str(DEMO / "labels.txt"), "-o", str(tmp_path))
    assert next(word for word in printed.split() if word in LABELS) == "star"
    assert np.load(tmp_path / "probabilities.npy")[0, LABELS.index("star")] > 0.9
