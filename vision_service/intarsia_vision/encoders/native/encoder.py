"""Any described tower in int8 on Intarsia's own CPU kernels: one native call for each piece."""

from hashlib import sha256

from intarsia.settings import Settings
from intarsia_runtime.artifacts import load_artifact
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.devices import DeviceProfile
from intarsia_runtime.kernels.library import load_library
from intarsia_runtime.kernels.program import Team
from intarsia_runtime.kernels.targets import Target, best_target
from intarsia_runtime.models.text_tower import TextTower, Tower
from intarsia_runtime.models.tower_layers import TextSpec, describe_tower
from intarsia_vision.encoders.base import Embeddings, Encoder, Inputs
from intarsia_vision.encoders.native import packing
from intarsia_vision.encoders.native.calls import require_kernels
from intarsia_vision.encoders.native.forward import Forward
from intarsia_vision.encoders.native.pieces import piece_of
from intarsia_vision.encoders.native.text_forward import TextForward

_KEPT_PATCHES = 1500  # a larger piece gives its buffers back, since making them is a tiny share of its time


class NativeEncoder(Encoder):
    name = "native"
    device = "cpu"
    precision = "int8"
    max_batch = 1

    def __init__(
        self, family: Tower, settings: Settings, profile: DeviceProfile, target: Target | None = None
    ) -> None:
        spec = self._spec = family.spec if isinstance(family, TextTower) else describe_tower(family)
        require_kernels(spec)
        target = target or best_target()
        self._library = load_library(settings.cache_dir, target)
        # An embedder's vector is pooled from many rows, so it bears their coarser rounding.
        self._is_short = target.has_short_products and (isinstance(spec, TextSpec) or spec.gives_vector)
        self.environment = (self._library.name,)
        depends_on = {
            "model": family.checkpoint.tower_fingerprint,
            "tower": sha256(repr(spec).encode()).hexdigest(),
            "short": self._is_short,
        }
        self.artifact, self._weights = load_artifact(
            lambda folder: packing.load(folder, spec),
            settings.cache_dir,
            "tower-native",
            depends_on,
            f"{packing.__name__}:build",
            family,
            spec,
            self._is_short,
        )
        self._forward: Forward | None = None
        if isinstance(family, TextTower):
            self._text_forward = TextForward(self._library, family, self._weights, self._is_short)
        self._team = Team(self._library, settings.threads or allowed_cores())

    def run(self, inputs: Inputs) -> Embeddings:
        if isinstance(self._spec, TextSpec):
            return self._text_forward.run(self._team, inputs)[None]
        piece, forward = piece_of(self._spec.patches, inputs), self._forward
        if not (forward and forward.fits(piece)):
            forward = Forward(self._library, self._spec, self._weights, piece, self._is_short)
        self._forward = forward if len(piece.patches) <= _KEPT_PATCHES else None
        return forward.run(self._team, piece)[None]

    def close(self) -> None:
        self._team.close()
