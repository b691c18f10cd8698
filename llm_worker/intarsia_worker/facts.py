"""What the fleet is told about a model. None of it needs the model to be loaded."""

from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_runtime.models import model_fingerprint
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.models.embedders import EmbedderFamily
from intarsia_worker.text.template import ChatTemplate


def model_facts(family: DecoderFamily) -> ModelFacts:
    if isinstance(family, EmbedderFamily):
        return family.facts()
    checkpoint, template = family.checkpoint, ChatTemplate(family, {})
    statuses = [path.stat() for path in checkpoint.weight_files]
    return ModelFacts(
        family=family.name,
        text_only=not family.sees_images,
        max_positions=family.decoder.max_positions,
        page_prompt=family.page_prompt,
        fingerprint=model_fingerprint(family),
        calls_tools=template.tool_support.offers_tools,
        thinks=template.thinks,
        parameters=checkpoint.count_parameters(),
        weight_bytes=sum(status.st_size for status in statuses),
        modified_at=int(max(status.st_mtime for status in statuses)),
    )
