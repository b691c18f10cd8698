"""The parts that a chat's answer may have, in order: reasoning, text or JSON, and calls."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from intarsia_worker.text.calls.arguments import Arguments
from intarsia_worker.text.calls.formats import CallFormat
from intarsia_worker.text.tags import Tags
from intarsia_worker.text.thoughts import ThoughtTags


class Thinking(Enum):
    NEVER = auto()
    UNEXPECTED = auto()  # the model has the tags, but its prompt does not lead it to think
    OPTIONAL = auto()  # the answer may open with a thought
    BEGUN = auto()  # the prompt has opened one


@dataclass(frozen=True)
class AnswerShape:
    """It follows from the job and the model alone, so every worker reads the same tokens the same way."""

    job_id: str
    tags: Tags
    thinking: Thinking
    thought_tags: ThoughtTags
    json_schema: str
    call_format: CallFormat
    functions: Mapping[str, Arguments]  # those that may be called, by name
    must_call: bool
    max_calls: int
    bars_calls: bool  # the model could be tempted to call, and must not
    ignored_fields: Sequence[str]

    @property
    def is_plain(self) -> bool:
        """Whether the answer is all text, or all JSON."""
        return self.thinking is Thinking.NEVER and not self.functions

    @property
    def calls_may_follow_text(self) -> bool:
        return bool(self.functions and self.call_format.tag and not self.must_call and not self.json_schema)

    def call_id(self, choice: int, index: int) -> str:
        return "call_" + hashlib.sha256(f"{self.job_id}:{choice}:{index}".encode()).hexdigest()[:24]
