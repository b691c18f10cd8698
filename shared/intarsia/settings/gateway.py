from pydantic import BaseModel, Field

from intarsia.settings.types import Repeated


class GatewaySettings(BaseModel):
    """Gateway"""

    port: int = Field(default=8000, ge=0, le=65535, description="The HTTP port.")
    api_key: Repeated = Field(default=(), repr=False, description="A key that HTTP clients must send.")
