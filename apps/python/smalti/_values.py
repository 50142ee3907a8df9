"""OrtValue: a value on the host or on a GPU, apart from any session."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smalti import _native
from smalti._arrays import DLPACK_CUDA, capsule_of, dtype_of
from smalti._errors import InvalidInput, Unsupported
from smalti._onnxruntime import type_of

ElementType = DTypeLike | int
"""A NumPy type, or a number of ONNX's TensorProto.DataType."""

_ONNX_NUMBERS = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "string": 8,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}


def element_of(given: ElementType) -> str:
    """As the native module names it."""
    if isinstance(given, int):
        element = {number: name for name, number in _ONNX_NUMBERS.items()}.get(given)
    else:
        element = "string" if np.dtype(given).kind in "OSU" else np.dtype(given).name
    if element not in _ONNX_NUMBERS:
        raise Unsupported(f"a tensor cannot have the element type {given!r}")
    return element


def device_of(device_type: str, device_id: int) -> str:
    return "cpu" if device_type.lower() == "cpu" else f"{device_type.lower()}:{device_id}"


@functools.cache
def open_device(name: str) -> _native.Device:
    return _native.Device.open(name)


class OrtValue:
    """A tensor, a sequence or an empty optional. A session takes it wherever it takes an array."""

    def __init__(self, contents: NDArray[Any] | _native.Buffer | list[Any] | None) -> None:
        """For the package's own use: call one of the class methods."""
        self._smalti_contents = contents  # The native module looks for this name

    @classmethod
    def ortvalue_from_numpy(
        cls, array: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        """On the CPU it shares the elements of a dense array, and on a GPU it has a copy."""
        return cls._copied_to(device_of(device_type, device_id), np.require(array, None, ["C"]))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: NDArray[Any], /, element_type: int) -> Self:
        """Takes the array's bits for another type of the same size."""
        dtype = dtype_of(element_of(element_type))
        if dtype.itemsize != array.itemsize:
            raise InvalidInput(f"{array.dtype} and {dtype} differ in size")
        return cls.ortvalue_from_numpy(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> Self:
        """With no defined contents."""
        device, element = device_of(device_type, device_id), element_of(element_type)
        if device == "cpu":
            return cls(np.empty(shape, dtype_of(element)))
        return cls(open_device(device).allocate(element, shape))

    @classmethod
    def from_dlpack(cls, tensor: Any, /) -> Self:  # noqa: ANN401
        """Shares the elements of another library's tensor, on the host or an NVIDIA GPU."""
        kind, ordinal = tensor.__dlpack_device__()
        if kind != DLPACK_CUDA:
            return cls(np.from_dlpack(tensor))
        return cls(open_device(f"cuda:{ordinal}").adopt(capsule_of(tensor, "the tensor")))

    @classmethod
    def _copied_to(cls, device: str, value: NDArray[Any]) -> Self:
        if device == "cpu":
            return cls(value)
        buffer = open_device(device).allocate(element_of(value.dtype), value.shape)
        buffer.write(value)
        return cls(buffer)

    @classmethod
    def _at(
        cls, device: str, element_type: ElementType, shape: Sequence[int], address: int
    ) -> Self:
        """Refers to the caller's memory."""
        element, shape = element_of(element_type), [int(size) for size in shape]
        count = math.prod(shape)
        if element == "string" or min(shape, default=0) < 0 or (count > 0 and address == 0):
            raise InvalidInput(f"{element}{shape} cannot lie at address {address:#x}")
        if device != "cpu":
            return cls(open_device(device).borrow(element, shape, address))
        dtype = dtype_of(element)
        memory = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
        return cls(np.frombuffer(memoryview(memory), dtype).reshape(shape))

    @property
    def _tensor(self) -> NDArray[Any] | _native.Buffer:
        if isinstance(self._smalti_contents, list) or self._smalti_contents is None:
            raise InvalidInput("the OrtValue is not a tensor")
        return self._smalti_contents

    @property
    def _element(self) -> str:
        tensor = self._tensor
        return tensor.element if isinstance(tensor, _native.Buffer) else element_of(tensor.dtype)

    @property
    def _device(self) -> str:
        contents = self._smalti_contents
        return contents.device if isinstance(contents, _native.Buffer) else "cpu"

    def has_value(self) -> bool:
        return self._smalti_contents is not None

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._smalti_contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return self._device.partition(":")[0]

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return type_of(self._element)

    def element_type(self) -> int:
        return _ONNX_NUMBERS[self._element]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * dtype_of(self._element).itemsize

    def data_ptr(self) -> int:
        tensor = self._tensor
        return tensor.address if isinstance(tensor, _native.Buffer) else tensor.ctypes.data

    def numpy(self) -> NDArray[Any]:
        """On the CPU it shares the elements, and from a GPU it is a copy."""
        tensor = self._tensor
        return tensor.read() if isinstance(tensor, _native.Buffer) else tensor

    def update_inplace(self, source: "NDArray[Any] | OrtValue") -> None:
        """Copies the elements of a tensor of the same type and shape."""
        tensor = self._tensor
        if isinstance(tensor, _native.Buffer):
            tensor.write(source)
            return
        array = np.asarray(source)
        if (array.dtype, array.shape) != (tensor.dtype, tensor.shape):
            raise InvalidInput(
                f"cannot copy {array.dtype}{list(array.shape)} to {tensor.dtype}{self.shape()}"
            )
        tensor[...] = array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def _exporter(self) -> Any:  # noqa: ANN401
        tensor = self._tensor
        return tensor.dlpack() if isinstance(tensor, _native.Buffer) else tensor

    def __dlpack__(self, **options: Any) -> object:  # noqa: ANN401
        return self._exporter().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, ordinal = self._exporter().__dlpack_device__()
        return kind, ordinal
