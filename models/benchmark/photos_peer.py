"""The short ONNX Runtime script that photos.py compares with. Zero threads is its default.

python photos_peer.py MODEL FOLDER SCORES.npy THREADS
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def main(model: str, folder: str, scores: str, threads: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    (port,) = session.get_inputs()
    rows = []
    for file in sorted(Path(folder).iterdir()):
        image = Image.open(file).convert("RGB").resize(port.shape[:1:-1], Image.Resampling.BILINEAR)
        pixels = (np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION
        rows.append(session.run(None, {port.name: pixels.transpose(2, 0, 1)[None]})[0][0])
    np.save(scores, np.stack(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
