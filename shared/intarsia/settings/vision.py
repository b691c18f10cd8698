from pydantic import BaseModel, Field

from intarsia.settings.types import Repeated


class VisionSettings(BaseModel):
    """Vision service"""

    grpc_port: int = Field(default=50051, ge=0, le=65535, description="Its port; 0 takes a free one.")
    vision_target: Repeated = Field(
        default=(), description="HOST:PORT of a vision service. Default: those that announce themselves."
    )
    cache_url: str | None = Field(
        default=None, repr=False, description="The Redis that holds embeddings. Default: the queue's."
    )
