"""From samples with a stated curve and primaries to sRGB. Numbers are the code points of ITU-T H.273."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.floating]
Primaries = tuple[float, ...]  # x and y of white, red, green and blue

PQ, HLG = 16, 18
_D65, _C = (0.3127, 0.3290), (0.310, 0.316)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
SRGB = (*_D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
ADOBE_RGB = (*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
# Television's other primaries and curves are so near sRGB's that they are taken for them.
_PRIMARIES = {
    4: (*_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    8: (*_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    10: (1 / 3, 1 / 3, 1, 0, 0, 1, 0, 0),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
}
_GAMMAS = {5: 2.8, 8: 1.0, 17: 2.6}
_DECADES = {9: 2.0, 10: 2.5}  # of the logarithmic curves
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_WHITE_NITS, _HLG_NITS = 203, 1000  # paper white and the reference display, from BT.2408
_HLG_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_KNEE = 0.7  # light below this share of white is never compressed
_STEPS = 2**14 - 1
_PIXELS_AT_ONCE = 2**15


@dataclass(frozen=True)
class Encoding:
    """How samples stand for light. The default is sRGB."""

    primaries: Primaries = SRGB
    gamma: float = 0  # of a plain power curve
    curve: int = 0  # PQ, HLG or a logarithm
    is_narrow: bool = False  # black is 16 and white 235

    @classmethod
    def of(cls, primaries: int, transfer: int, is_narrow: bool = False) -> Self:
        curve = transfer if transfer in (PQ, HLG, *_DECADES) else 0
        unstated = _PRIMARIES[9] if curve in (PQ, HLG) and primaries in (0, 2) else SRGB
        return cls(_PRIMARIES.get(primaries, unstated), _GAMMAS.get(transfer, 0), curve, is_narrow)

    @property
    def is_hdr(self) -> bool:
        return self.curve in (PQ, HLG)


def convert(image: Image.Image, encoding: Encoding) -> None:
    """Makes an RGB image sRGB, in place. HDR's paper white is white, less the room for highlights."""
    matrix, to_light = to_srgb_matrix(encoding.primaries).T.astype(np.float32), _to_light(encoding)
    peak = 1.0
    if encoding.is_hdr:
        brightest = max(np.flatnonzero(np.reshape(image.histogram(), (3, 256)).any(0)))
        peak = float(_displayed(to_light[[brightest] * 3], encoding)[0])
    rows = max(1, _PIXELS_AT_ONCE // image.width)
    for top in range(0, image.height, rows):
        strip = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))))
        light = _displayed(to_light.take(strip.reshape(-1, 3)), encoding)
        if peak > 1:
            light = _compressed(light, peak)
        steps = (np.clip(light @ matrix, 0, 1) * _STEPS + 0.5).astype(np.uint16)
        image.paste(Image.fromarray(_from_light().take(steps).reshape(strip.shape)), (0, top))


def to_srgb_matrix(primaries: Primaries) -> Floats:
    """For linear light, with white staying white."""
    source, target = _to_cones(primaries), _to_cones(SRGB)
    return np.linalg.solve(target, source * (target.sum(1) / source.sum(1))[:, None])


def _to_cones(primaries: Primaries) -> Floats:
    x, y = np.reshape(primaries, (4, 2)).T
    points = np.stack([x, y, 1 - x - y])
    white, colours = points[:, 0] / y[0], points[:, 1:]
    return np.asarray(_BRADFORD @ (colours * np.linalg.solve(colours, white)))


def _to_light(encoding: Encoding) -> Floats:
    """For each sample, where 1 is white; for HLG, the scene's light."""
    value = np.clip((np.arange(256) - 16) / 219, 0, 1) if encoding.is_narrow else np.arange(256) / 255
    if encoding.curve == PQ:
        root = value ** (1 / 78.84375)
        share = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        light = share * 10_000 / _WHITE_NITS
    elif encoding.curve == HLG:
        upper = (np.exp((value - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(value <= 0.5, value**2 / 3, upper)
    elif encoding.curve:
        light = (value > 0) * 10 ** ((value - 1) * _DECADES[encoding.curve])
    elif encoding.gamma:
        light = value**encoding.gamma
    else:
        light = np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


def _displayed(light: Floats, encoding: Encoding) -> Floats:
    if encoding.curve != HLG:
        return light
    return np.asarray(light * ((light @ _HLG_LUMA) ** 0.2 * (_HLG_NITS / _WHITE_NITS))[..., None])


def _compressed(light: Floats, peak: float) -> Floats:
    """Bends the light above the knee so that `peak` is white. A pixel's channels keep their ratios."""
    most = np.maximum(np.maximum(light[:, 0], light[:, 1]), np.maximum(light[:, 2], _KNEE))
    over, top = (most - _KNEE) / (1 - _KNEE), (peak - _KNEE) / (1 - _KNEE)
    bent = _KNEE + (1 - _KNEE) * over * (1 + over / top**2) / (1 + over)
    return np.asarray(light * (bent / most)[:, None])


@functools.cache
def _from_light() -> NDArray[np.uint8]:
    light = np.arange(_STEPS + 1) / _STEPS
    value = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * value), np.uint8)
