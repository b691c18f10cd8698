"""What all of a worker's jobs share."""

from dataclasses import dataclass, field

from intarsia.settings import Settings
from intarsia.store.embeddings import EmbeddingStore
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.vision_pool import VisionPool
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.protocol import Engine
from intarsia_worker.jobs.held_embeddings import HeldEmbeddings
from intarsia_worker.jobs.lease_keeper import LeaseKeeper
from intarsia_worker.jobs.schema_guard import SchemaGuard
from intarsia_worker.text.embedded_input import InputRenderer
from intarsia_worker.text.renderer import PromptRenderer


@dataclass(frozen=True)
class Services:
    settings: Settings
    family: DecoderFamily
    tokenizer: Tokenizer
    renderer: PromptRenderer
    engine: Engine
    keeper: LeaseKeeper
    vision: VisionPool
    store: EmbeddingStore
    embeddings: HeldEmbeddings
    metrics: Metrics
    embedder: InputRenderer | None = None  # if the model is one
    schemas: SchemaGuard = field(default_factory=SchemaGuard)
