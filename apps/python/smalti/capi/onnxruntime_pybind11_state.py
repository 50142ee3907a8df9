"""ONNX Runtime's names for errors. Smalti has three kinds, so several names share one."""

from smalti._errors import Error, InvalidInput, Unsupported

Fail = EPFail = EngineError = RuntimeException = Error
InvalidArgument = InvalidGraph = InvalidProtobuf = NoSuchFile = InvalidInput
NotImplemented = Unsupported
