"""What `--schema` leaves to the run: the mode, the detail and the model. A run ends as it began."""

from dataclasses import replace
from typing import Any

from intarsia.errors import InvalidRequest
from intarsia_pipelines.catalogues.fields import fields_of
from intarsia_pipelines.catalogues.options import FORMS_MODEL, Options
from intarsia_pipelines.catalogues.schema import Schema
from intarsia_pipelines.runs.journal import Journal


def with_defaults(options: Options, journal: Journal) -> tuple[Options, str]:
    """The options with their mode settled, and the model that suits them, if any does better than another."""
    if options.per_field and options.one_answer:
        raise InvalidRequest("--per-field and --one-answer are two ways to ask; give one")
    if options.one_answer and not options.schema:
        raise InvalidRequest("--one-answer needs --schema")
    begun: dict[str, Any] = journal.get("settings") if journal.has_answers and not options.overwrite else {}
    if not options.schema or (begun and not begun.get("--schema")):
        return replace(options, detail=options.detail or "auto"), ""
    fits, can_copy = _fits_field_by_field(options)
    per_field = options.per_field or (
        not options.one_answer and bool(begun.get("--per-field") if begun else fits)
    )
    is_chosen_by_file = per_field and not begun.get("--detail")
    options = replace(
        options, per_field=per_field, detail=options.detail or (None if is_chosen_by_file else "auto")
    )
    return options, begun.get("--model") or (FORMS_MODEL if per_field and can_copy else "")


def _fits_field_by_field(options: Options) -> tuple[bool, bool]:
    """Whether that would lose nothing of the answer, and whether any field could be copied."""
    schema = Schema.parse(options.schema or "")
    try:
        fields = fields_of(schema.root)
    except InvalidRequest:
        return False, False
    return schema.is_closed and len(options.prompts) < 2, any(field.can_be_copied for field in fields)
