"""What the native module calls for anything but a dense NumPy array of the right type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti._errors import InvalidInput

DLPACK_CUDA = 2
_LEGACY_DEFAULT_STREAM = 1


def dtype_of(element: str) -> np.dtype[Any]:
    if element == "string":
        return np.dtype(object)
    if element != "bfloat16":
        return np.dtype(element)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def _exportable(array: NDArray[Any], name: str, element: str) -> NDArray[Any]:
    if array.dtype != dtype_of(element):
        raise InvalidInput(f'"{name}" is {array.dtype}, and the model\'s is {element}')
    return array.view(np.uint16) if element == "bfloat16" else array


def capsule_of(tensor: Any, name: str) -> object:  # noqa: ANN401
    try:
        if tensor.__dlpack_device__()[0] == DLPACK_CUDA:
            return tensor.__dlpack__(stream=_LEGACY_DEFAULT_STREAM)
        return tensor.__dlpack__()
    except BufferError as error:
        raise InvalidInput(f'"{name}": {error}') from error


def readable(value: object, name: str, element: str) -> object:
    """A dense NumPy array or a DLPack capsule. Only lists and Python's numbers change type."""
    if isinstance(value, np.ndarray | np.generic):
        dense = np.require(value, value.dtype.newbyteorder("="), ["C", "A", "E"])
        return _exportable(dense, name, element)
    if hasattr(value, "__dlpack__"):
        return capsule_of(value, name)
    if not isinstance(value, list | tuple | int | float):
        raise InvalidInput(f'"{name}" is a {type(value).__name__}, where an array is needed')
    try:
        array = np.array(value, dtype_of(element))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f'"{name}": {error}') from error
    if array.dtype.kind in "biu" and not np.array_equal(array, np.array(value, object)):
        raise InvalidInput(f'"{name}" has numbers that {element} cannot hold')
    return _exportable(array, name, element)


def writable(value: object, name: str, element: str) -> object:
    """The same without a copy."""
    if isinstance(value, np.ndarray):
        return _exportable(np.asarray(value), name, element)
    if hasattr(value, "__dlpack__"):
        return capsule_of(value, name)
    raise InvalidInput(f'"{name}" is a {type(value).__name__}, where an array is needed')


def flatten_strings(value: object, name: str) -> tuple[tuple[int, ...], list[bytes]]:
    array = np.asarray(value, object)
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise InvalidInput(f'"{name}" must hold strings')
    return array.shape, [item.encode() if isinstance(item, str) else item for item in array.flat]


def string_array(strings: list[str], shape: list[int]) -> NDArray[np.object_]:
    return np.array(strings, object).reshape(shape)
