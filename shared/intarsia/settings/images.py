from pydantic import BaseModel, Field

from intarsia.settings.types import Repeated


class ImageSettings(BaseModel):
    """Images"""

    allow_host: Repeated = Field(
        default=(), description="A private host or network that images may be fetched from."
    )
    max_image_mb: float = Field(default=64, gt=0, description="MiB in one image or PDF.")
    max_request_mb: float = Field(default=256, gt=0, description="MiB in all the files of one request.")
    max_images: int = Field(default=64, gt=0, description="Images in one request, PDF pages included.")
    max_tiles: int = Field(default=512, gt=0, description="Tiles in one request.")
