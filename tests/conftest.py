import tests  # noqa: F401  It turns ONNX Runtime's telemetry off
