"""Eight corruptions of images, after the kinds in Hendrycks and Dietterich (2019).

Each takes [N, H, W, 3] floats in [0, 1]. Lengths are in pixels of a 32 x 32 image, and grow with
the root of a larger one's side.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

LEVELS = ("mild", "severe")


def _pixels(x: np.ndarray, length: float) -> float:
    return length * np.sqrt(x.shape[1] / 32)


def _gaussian_noise(x: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    return x + std * rng.standard_normal(x.shape, np.float32)


def _impulse_noise(x: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    draws = rng.random(x.shape, np.float32)
    return np.where(draws < share, draws < share / 2, x)


def _blur(x: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    return ndimage.gaussian_filter(x, _pixels(x, std), axes=(1, 2))


def _motion_blur(x: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    along = [ndimage.gaussian_filter1d(x, _pixels(x, std), axis) for axis in (1, 2)]
    return np.where(rng.random((len(x), 1, 1, 1)) < 0.5, *along)


def _contrast(x: np.ndarray, kept: float, rng: np.random.Generator) -> np.ndarray:
    mean = x.mean((1, 2), keepdims=True)
    return mean + kept * (x - mean)


def _fog(x: np.ndarray, density: float, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.random((len(x), 4, 4))
    cloud = ndimage.zoom(coarse, (1, x.shape[1] / 4, x.shape[2] / 4), order=1)[..., None]
    return (x + density * cloud) / (1 + density)


def _through_pillow(x: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    images = map(Image.fromarray, (255 * x).round().astype(np.uint8))
    return np.array([np.asarray(change(image)) for image in images]) / 255


def _pixelate(x: np.ndarray, side: float, rng: np.random.Generator) -> np.ndarray:
    def change(image: Image.Image) -> Image.Image:
        width, height = (max(1, round(size / _pixels(x, side))) for size in image.size)
        small = image.resize((width, height), Image.Resampling.BOX)
        return small.resize(image.size, Image.Resampling.NEAREST)

    return _through_pillow(x, change)


def _jpeg(x: np.ndarray, quality: float, rng: np.random.Generator) -> np.ndarray:
    def change(image: Image.Image) -> Image.Image:
        content = io.BytesIO()
        image.save(content, "JPEG", quality=int(quality))
        return Image.open(content)

    return _through_pillow(x, change)


class Corruption(NamedTuple):
    """`is_for_development` marks the half on which the methods' design was settled."""

    apply: Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
    mild: float
    severe: float
    is_for_development: bool


CORRUPTIONS = {
    "Gaussian noise": Corruption(_gaussian_noise, 0.03, 0.1, True),
    "blur": Corruption(_blur, 0.5, 1.25, True),
    "contrast": Corruption(_contrast, 0.7, 0.2, True),
    "pixelation": Corruption(_pixelate, 1.2, 2.0, True),
    "impulse noise": Corruption(_impulse_noise, 0.01, 0.07, False),
    "motion blur": Corruption(_motion_blur, 0.6, 2.0, False),
    "fog": Corruption(_fog, 0.3, 1.5, False),
    "JPEG": Corruption(_jpeg, 60, 10, False),
}


def corrupt(images: np.ndarray, name: str, level: str, seed: int = 0) -> np.ndarray:
    """Bytes in, and bytes out."""
    corruption = CORRUPTIONS[name]
    strength = corruption.mild if level == "mild" else corruption.severe
    changed = corruption.apply(images / np.float32(255), strength, np.random.default_rng(seed))
    return (255 * changed.clip(0, 1)).round().astype(np.uint8)
