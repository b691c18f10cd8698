from pydantic import BaseModel, Field


class EngineSettings(BaseModel):
    """Worker"""

    max_model_len: int | None = Field(
        default=None,
        ge=2,
        description="Tokens of prompt and answer together. Default: the model's limit or the KV pool's size.",
    )
    max_sequences: int = Field(default=64, gt=0, description="Choices that a worker decodes at once.")
    max_step_tokens: int = Field(default=512, gt=0, description="Tokens in one step, so the largest chunk.")
    max_embeddings_mb: float | None = Field(
        default=None,
        gt=0,
        description="Embeddings that a worker holds. Default: its share of a quarter of the free memory.",
    )
    step_target_ms: float = Field(
        default=60, gt=0, description="While streams run, prefill chunks shrink to keep a step this short."
    )
    speculative_tokens: int = Field(
        default=4,
        ge=0,
        le=16,
        description="Tokens drafted in one step, and up to four times as many while they are likely to be "
        "right; 0 turns drafting off.",
    )
    draft_model: str = Field(
        default="auto",
        min_length=1,
        description="A small model with the same vocabulary, which guesses tokens for the large one to "
        "check. `auto` takes a known one, and `none` takes none.",
    )
    prefix_disk_mb: float = Field(
        default=4096, ge=0, description="MiB of long prompts' prefixes in --data-dir; 0 keeps none there."
    )
    prefix_shared_mb: float = Field(
        default=2048, ge=0, description="MiB of prefixes at --cache-url, for other machines; 0 shares none."
    )
    prefix_ttl_seconds: int = Field(
        default=86400, gt=0, description="How long a saved prefix is kept after a request last sent it."
    )
    pdf_words: bool = Field(
        default=True, description="A chat's prompt holds a PDF's visible words, beside its pages' pictures."
    )
    image_wait_seconds: float = Field(
        default=30, gt=0, description="How long a worker holds a job with no encoder before it requeues it."
    )
    engine_timeout_seconds: float = Field(
        default=120, gt=0, description="A step that takes longer counts as hung, and the worker exits."
    )

    @property
    def named_draft_model(self) -> str:
        return "" if self.draft_model in ("auto", "none") else self.draft_model

    @property
    def fair_share(self) -> int:
        """The choices of one live request that count against --max-sequences. Its others use what is idle."""
        return max(1, min(self.max_sequences, self.max_step_tokens) // 4)
