"""Real networks to test Smalti with, and the benchmarks that time it beside its peers."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before any module here loads ONNX Runtime
