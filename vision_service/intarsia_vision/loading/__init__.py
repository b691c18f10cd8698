"""From a URL to upright sRGB pixels."""

from intarsia_vision.loading.decoder import ImageDecoder, Picture
from intarsia_vision.loading.fetcher import Fetched, Fetcher
from intarsia_vision.loading.urls import redact

__all__ = ["Fetched", "Fetcher", "ImageDecoder", "Picture", "redact"]
