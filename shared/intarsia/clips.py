"""What the decoder of a video tells the model family that picks its frames."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Clip:
    """A video as if its rate were constant: frame N is what shows after N / `frame_rate` seconds."""

    width: int  # upright
    height: int
    num_frames: int
    frame_rate: float

    @property
    def seconds(self) -> float:
        return self.num_frames / self.frame_rate
