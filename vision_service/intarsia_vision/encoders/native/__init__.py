from intarsia_vision.encoders.native.encoder import NativeEncoder

__all__ = ["NativeEncoder"]
