"""Stain normalisation: fitted once on a sample of clean tissue, then applied as a fixed map."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from pachi._plumbing.pixels import Array, import_tiatoolbox

StainMap = Callable[[Array], Array]

MAX_FIT_PIXELS = 40_000
MIN_FIT_PIXELS = 200
MIN_STAIN_ANGLE = np.radians(12)
MAX_GAIN = 3.5
_LOGS = np.log(np.arange(1, 257, dtype=np.float32))


@dataclass(frozen=True)
class Stain:
    """How one slide is coloured.

    For Macenko and Vahadane, ``rows`` holds the optical densities of haematoxylin and eosin at
    their 99th-percentile strengths. For Reinhard it holds the mean and deviation in CIELAB.
    """

    method: str
    glass: list[float]
    rows: list[list[float]]


# Haematoxylin and eosin in the customary reference directions, at the strength of a typical scan.
_REFERENCE = [[1.10, 1.35, 0.65], [0.16, 0.80, 0.42]]
_TARGET_ROWS = {
    "macenko": _REFERENCE,
    "vahadane": _REFERENCE,
    "reinhard": [[64.0, 24.0, -13.0], [15.0, 8.0, 6.0]],
    "none": [],
}


def default_target(method: str) -> Stain:
    """The colours to which newly trained models normalise."""
    return Stain(method, [255.0] * 3, _TARGET_ROWS[method])


def optical_density(rgb: Array, glass: Array) -> Array:
    return np.asarray(np.log((glass + 1) / (rgb.astype(np.float32) + 1)), np.float32)


def chroma(density: Array) -> Array:
    """Both dyes absorb green more than red or blue. Shadow, dirt and mounting medium do not."""
    return np.asarray(density[..., 1] - np.minimum(density[..., 0], density[..., 2]))


def brightest(pixels: Array) -> Array:
    """The mean colour of the brightest 1% of N x 3 pixels: glass, seen through lumens and gaps."""
    lightness = pixels.sum(axis=1, dtype=np.float32)
    return np.asarray(pixels[lightness >= np.percentile(lightness, 99)].mean(axis=0), np.float32)


def _macenko(density: Array) -> Array:
    plane = np.linalg.eigh(np.cov(density.T))[1][:, [2, 1]]
    # The first axis must point into the data, or the angles wrap round.
    mean = density.mean(axis=0) @ plane
    centre = np.arctan2(mean[1], mean[0])
    flat = density @ plane
    angles = (np.arctan2(flat[:, 1], flat[:, 0]) - centre + np.pi) % (2 * np.pi) - np.pi
    extremes = centre + np.percentile(angles, [1, 99])
    return np.asarray(np.column_stack([np.cos(extremes), np.sin(extremes)]) @ plane.T)


def _vahadane(density: Array) -> Array:
    extractor = import_tiatoolbox("tools.stainextract", "Vahadane").VahadaneExtractor(1.0)
    rgb = np.clip(255 * np.exp(-density), 1, 255).astype(np.uint8)
    np.random.seed(0)  # Its dictionary learning draws from the global generator.
    return np.asarray(extractor.get_stain_matrix(rgb[:, None]))


def _separated(vectors: Array) -> Array:
    """Haematoxylin first, and far enough from eosin that unmixing does not amplify noise."""
    vectors = vectors[np.argsort(-vectors[:, 0], kind="stable")]
    if np.arccos(np.clip(vectors[0] @ vectors[1], -1, 1)) >= MIN_STAIN_ANGLE:
        return vectors
    middle = vectors.mean(axis=0) / np.linalg.norm(vectors.mean(axis=0))
    across = vectors[0] - vectors[1] + [1e-3, -1e-3, 0]
    across -= (across @ middle) * middle
    across *= np.sin(MIN_STAIN_ANGLE / 2) / np.linalg.norm(across)
    middle *= np.cos(MIN_STAIN_ANGLE / 2)
    return np.stack([middle + across, middle - across])


def _lab(density: Array) -> Array:
    from skimage.color import rgb2lab

    return np.asarray(rgb2lab(np.exp(-density).clip(0, 1)))


def fit_stain(rgb: Array, target: Stain, glass: Array | None = None) -> Stain:
    """Fit ``target``'s method to RGB pixels of any shape, seen against the colour of ``glass``."""
    pixels = rgb.reshape(-1, 3)
    pixels = pixels[:: len(pixels) // MAX_FIT_PIXELS | 1]
    glass = brightest(pixels) if glass is None else glass
    density = optical_density(pixels, glass)
    strength = density.mean(axis=1)
    # Relative to the sample, so that a faint slide still has stained pixels to fit.
    density = density[strength > np.clip(0.3 * np.percentile(strength, 95), 0.03, 0.15)]
    if target.method == "none" or len(density) < MIN_FIT_PIXELS:
        return Stain(target.method, glass.tolist(), target.rows)
    if target.method == "reinhard":
        lab = _lab(density)
        rows = np.stack([lab.mean(axis=0), np.maximum(lab.std(axis=0), 1.0)])
    else:
        vectors = _separated((_macenko if target.method == "macenko" else _vahadane)(density))
        strengths = np.percentile(density @ np.linalg.pinv(vectors), 99, axis=0)
        weakest = np.linalg.norm(target.rows, axis=1) / MAX_GAIN
        rows = vectors * np.maximum(strengths, weakest)[:, None]
    return Stain(target.method, glass.tolist(), rows.tolist())


def _density_map(source: Stain, target: Stain) -> StainMap:
    # log(out) = log(in + 1) @ matrix + offset: unmixing and remixing are one product.
    mix = np.linalg.pinv(source.rows) @ np.array(target.rows)
    offset = np.log(256) - np.log(np.add(source.glass, 1)) @ mix
    # numpy and BLAS are slow on rows of three, so the product takes several pixels a row.
    matrices = {n: np.kron(np.eye(n), mix).astype(np.float32) for n in (1, 2, 4)}

    def apply(rgb: Array) -> Array:
        width = rgb.shape[-2]
        matrix = matrices[math.gcd(width, 4)]
        values = (_LOGS.take(rgb).reshape(-1, len(matrix)) @ matrix).reshape(-1, 3 * width)
        values += np.tile(offset.astype(np.float32), width)
        np.exp(values, out=values)
        values -= 0.5
        return np.asarray(np.clip(values, 0, 255, out=values).astype(np.uint8).reshape(rgb.shape))

    return apply


def _reinhard_map(source: Stain, target: Stain) -> StainMap:
    from skimage.color import lab2rgb

    steps = np.linspace(0, 255, 33)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    density = optical_density(np.stack([red, green, blue], -1), np.array(source.glass))
    (mean, spread), (to_mean, to_spread) = np.array(source.rows), np.array(target.rows)
    with warnings.catch_warnings(action="ignore"):  # Corners of the cube leave the gamut.
        mapped = lab2rgb((_lab(density) - mean) / spread * to_spread + to_mean)
    # Reinhard moves every colour, so fade it out towards glass.
    stained = np.clip((density.max(axis=-1, keepdims=True) - 0.035) / 0.12, 0, 1)
    table = ImageFilter.Color3DLUT(33, (stained * mapped + 1 - stained).astype(np.float32))

    def apply(rgb: Array) -> Array:
        image = Image.fromarray(rgb.reshape(-1, rgb.shape[-2], 3))
        return np.asarray(image.filter(table)).reshape(rgb.shape)

    return apply


def stain_map(source: Stain, target: Stain) -> StainMap:
    """The function that recolours uint8 RGB images from ``source`` to ``target``."""
    if target.method == "none":
        return lambda rgb: rgb
    return (_reinhard_map if target.method == "reinhard" else _density_map)(source, target)


def normalise(rgb: Array, target: Stain) -> Array:
    """Recolour pixels that share one staining, fitting it on those same pixels."""
    return stain_map(fit_stain(rgb, target), target)(rgb)
