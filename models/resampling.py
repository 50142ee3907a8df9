"""The command line's resizing, from its definition and in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def _weights(old: int, new: int) -> NDArray[np.float64]:
    """[new, old]: Catmull-Rom's cubic enlarges, and Mitchell's shrinks. The edges are repeated."""
    b, c = (0, 1 / 2) if new > old else (1 / 3, 1 / 3)
    stretch = max(old / new, 1)
    reach = int(2 * stretch) + 1
    taps = np.arange(-reach, old + reach)
    x = np.abs(taps + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / stretch
    near = np.polyval([12 - 9 * b - 6 * c, -18 + 12 * b + 6 * c, 0, 6 - 2 * b], x)
    far = np.polyval([-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c], x)
    cubic = np.select([x < 1, x < 2], [near, far])
    weights = np.zeros((new, old))
    np.add.at(weights.T, taps.clip(0, old - 1), (cubic / cubic.sum(1, keepdims=True)).T)
    return weights


def resampled(pixels: NDArray[Any], height: int, width: int) -> NDArray[np.float64]:
    """[height, width, channels], within the range of the pixels' type but not rounded."""
    rows, columns = _weights(pixels.shape[0], height), _weights(pixels.shape[1], width)
    planes = rows @ pixels.transpose(2, 0, 1).astype(np.float64, order="C") @ columns.T
    return np.asarray(planes.transpose(1, 2, 0).clip(0, np.iinfo(pixels.dtype).max))
