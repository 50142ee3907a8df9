"""Random ONNX models, run in Smalti and held to the standard. See docs/internals/testing.md."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Each worker has one core
