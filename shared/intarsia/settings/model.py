from pathlib import Path

from platformdirs import user_cache_path
from pydantic import BaseModel, Field


class ModelSettings(BaseModel):
    """Model"""

    model: str = Field(
        default="HuggingFaceTB/SmolVLM-256M-Instruct",
        min_length=1,
        description="A Hugging Face id, a folder, a GGUF file or an Ollama name. "
        "Jobs name their model by this text.",
    )
    revision: str | None = Field(default=None, description="The branch, tag or commit of a Hugging Face id.")
    subfolder: str | None = Field(default=None, description="The folder inside the repository to load.")
    chat_template: Path | None = Field(
        default=None, description="A Jinja file to use instead of the model's own chat template."
    )
    cache_dir: Path = Field(
        default_factory=lambda: user_cache_path("intarsia"),
        description="Where converted models and other built files are kept. Default: the user's cache.",
    )
