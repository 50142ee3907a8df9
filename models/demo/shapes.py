"""Draws the demo's data: one shape, of any size, turn and colour, on a shaded, noisy ground."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Outline = NDArray[np.complex128]


def _polygon(corners: int, radii: tuple[float, ...] = (1,)) -> Outline:
    turns = np.exp(2j * np.pi * np.arange(corners) / corners)
    return np.asarray(np.resize(radii, corners) * turns, dtype=np.complex128)


def _heart() -> Outline:
    t = np.linspace(0, 2 * np.pi, 48)
    height = 13 * np.cos(t) - 5 * np.cos(2 * t) - 2 * np.cos(3 * t) - np.cos(4 * t)
    return np.asarray((16 * np.sin(t) ** 3 - 1j * (height + 2)) / 17, dtype=np.complex128)


_CIRCLE = _polygon(48)
_ARM = np.array([0.95 - 0.3j, 0.95 + 0.3j, 0.3 + 0.3j])

# Each shape is its first outline less the others, inside the unit circle.
SHAPES: dict[str, list[Outline]] = {
    "circle": [_CIRCLE],
    "ring": [_CIRCLE, 0.55 * _CIRCLE],
    "crescent": [_CIRCLE, 0.85 * _CIRCLE + 0.5],
    "triangle": [_polygon(3)],
    "square": [_polygon(4)],
    "cross": [np.concatenate([_ARM * 1j**quarter for quarter in range(4)])],
    "star": [_polygon(10, (1, 0.42))],
    "heart": [_heart()],
}


def stencil(name: str, size: int, centre: complex, pose: complex) -> NDArray[np.float32]:
    """The shape's coverage of each pixel. `pose` scales and turns it; the image's side is one."""
    fine = 4 * size
    image = Image.new("L", (fine, fine))
    for index, outline in enumerate(SHAPES[name]):
        points = [(point.real, point.imag) for point in fine * (centre + pose * outline)]
        ImageDraw.Draw(image).polygon(points, fill=0 if index else 255)
    return np.asarray(image.reduce(4), dtype=np.float32) / np.float32(255)


def draw(name: str, size: int, random: np.random.Generator) -> NDArray[np.float32]:
    """A random picture of the shape, channels first, from 0 to 1."""
    radius = random.uniform(0.25, 0.46)
    centre = complex(*random.uniform(radius, 1 - radius, 2))
    coverage = stencil(name, size, centre, radius * np.exp(2j * np.pi * random.random()))
    ground, ink = random.random((2, 3, 1, 1))
    while np.abs(ground - ink).max() < 0.35:
        ink = random.random((3, 1, 1))
    ramp = np.linspace(-0.15, 0.15, size)
    shade = random.uniform(-1, 1) * ramp + random.uniform(-1, 1) * ramp[:, None]
    noise = random.normal(0, random.uniform(0, 0.05), (3, size, size))
    picture = ground + coverage * (ink - ground) + shade + noise
    return np.asarray(picture.clip(0, 1), dtype=np.float32)


def sample() -> Image.Image:
    """A gold star on blue, larger than the model's input."""
    coverage = stencil("star", 128, 0.5 + 0.52j, -0.42j)[..., None]
    blue, gold = np.array([24, 52, 120]), np.array([240, 190, 60])
    return Image.fromarray((blue + coverage * (gold - blue)).astype(np.uint8))
