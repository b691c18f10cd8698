"""Thoughts in a prompt: those of earlier answers, and the one that a template may open for the next."""

from collections.abc import Sequence
from dataclasses import dataclass

from intarsia.v1.jobs_pb2 import Message
from intarsia_worker.text.tags import END_THINK, THINK

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class ThoughtTags:
    opening: str = THINK
    closing: str = END_THINK
    thinks_unasked: bool = True  # so that only an empty thought in the prompt stops it

    def are_in(self, text: str) -> bool:
        return self.opening in text or self.closing in text

    def are_opened(self, when_on: str, when_off: str) -> bool:
        """From a template's prompts with thinking on and off. It opens a thought itself, or has a switch."""
        return when_on.rstrip().endswith(self.opening) or when_on != when_off

    def closed(self, prompt: str) -> str:
        """Ending in an empty thought, for a template that has no switch of its own."""
        ending = prompt.rstrip()
        if ending.endswith(self.closing) or not self.thinks_unasked:
            return prompt
        opened = ending if ending.endswith(self.opening) else prompt + self.opening
        return f"{opened}\n\n{self.closing}\n\n"


_CHANNEL = ThoughtTags("<|channel>thought", "<channel|>", thinks_unasked=False)  # Gemma 4's


def thought_tags_of(template: str) -> ThoughtTags:
    return _CHANNEL if _CHANNEL.are_in(template) else ThoughtTags()


def nearest_effort(effort: str, known: Sequence[str]) -> str | None:
    """Of two that are as near, the greater. No level stands in for "none", nor "none" for a level."""
    if effort in known or effort not in EFFORTS[1:]:
        return effort if effort in known else None
    levels = [level for level in reversed(known) if level != "none"]
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=None)


def with_thought_apart(message: Message) -> Message:
    """Moves a thought from an answer's text to its `reasoning`, since templates miss disguised tags."""
    if message.role != "assistant" or not message.parts or END_THINK not in message.parts[0].text:
        return message
    thought, _, answer = message.parts[0].text.partition(END_THINK)
    apart = Message()
    apart.CopyFrom(message)
    apart.reasoning = message.reasoning or thought.rpartition(THINK)[2].strip("\n")
    apart.parts[0].text = answer.lstrip("\n")
    return apart
