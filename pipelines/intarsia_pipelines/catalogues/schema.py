"""A JSON Schema as output columns."""

import json
import logging
from dataclasses import dataclass
from typing import Any, Self

from intarsia.errors import InvalidRequest
from intarsia.schemas.nodes import OPENERS, resolve
from intarsia_pipelines.catalogues.values import loosened

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schema:
    root: dict[str, Any]
    asked: dict[str, Any]  # what the model is held to; see `values`
    fields: list[str]
    is_closed: bool  # an answer holds nothing but its fields

    @classmethod
    def parse(cls, text: str) -> Self:
        root = json.loads(text)
        if isinstance(root, dict):  # OpenAI's response_format wraps the schema
            root = root.get("json_schema", root)
        if isinstance(root, dict) and "schema" in root:
            root = root["schema"]
        if not isinstance(root, dict):
            raise InvalidRequest("the schema must be a JSON object")
        shape = resolve(root, root)
        properties = shape.get("properties")
        fields = list(properties) if isinstance(properties, dict) else []
        required = shape.get("required")
        is_closed = bool(fields) and all(shape.get(word, False) is False for word in OPENERS)
        if isinstance(required, list):
            is_closed &= all(name in fields for name in required)
        if is_closed:  # or the model could spend its tokens on fields that have no column
            shape["additionalProperties"] = False
            shape.setdefault("type", "object")
        _check_enforceable(json.dumps(root, ensure_ascii=False))
        return cls(root, loosened(root), fields, is_closed)


def _check_enforceable(text: str) -> None:
    """Here, since otherwise every row would fail alike."""
    from intarsia.schemas.repair import enforceable_schema, fault_of

    text, unenforced = enforceable_schema(text)
    if unenforced:
        log.warning("answers may break these rules of the schema: %s", ", ".join(unenforced))
    if problem := fault_of(text):
        raise InvalidRequest(f"the JSON schema cannot be enforced: {problem.strip().splitlines()[0]}")
