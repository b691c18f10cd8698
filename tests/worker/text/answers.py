"""A model's text side without its weights: a request's prompt, grammar and parser."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from intarsia.jobs.request_validation import validate
from intarsia.jobs.results import Result
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Event, Tokens
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.submissions import build_submission
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.jobs.shaping import answer_shape
from intarsia_worker.text.answer_grammar import answer_grammar
from intarsia_worker.text.answer_parser import AnswerParser
from intarsia_worker.text.detokenizer import Detokenizer
from intarsia_worker.text.renderer import PromptRenderer
from tests.runtime.models.helpers import open_model
from tests.support.tool_models import TAGS, tagged_model

SETTINGS = Settings()
_folders = tempfile.TemporaryDirectory()


@cache
def text_side(source, tags_are_tokens=True):
    folder = Path(tempfile.mkdtemp(dir=_folders.name)) / "model"
    family = open_model(tagged_model(folder, source, TAGS if tags_are_tokens else []))
    tokenizer = load_tokenizer(family)
    return TextSide(family, tokenizer, PromptRenderer(family, tokenizer))


def job_of(messages="Hi", **fields):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return build_submission(validate(ChatRequest, {"messages": messages, **fields}), SETTINGS, "model").job


@dataclass
class TextSide:
    family: object
    tokenizer: object
    renderer: object

    @property
    def end_id(self):
        return self.tokenizer.control_tokens["<|im_end|>"].id

    def prompt_ids(self, *arguments, **fields):
        return self.renderer.render(job_of(*arguments, **fields).chat)[0]

    def prompt(self, *arguments, **fields):
        return self.spell(self.prompt_ids(*arguments, **fields))

    def spell(self, token_ids):
        return b"".join(map(self.tokenizer.spelling, token_ids)).decode(errors="replace")

    def plan(self, *arguments, **fields):
        job = job_of(*arguments, **fields)
        shape = answer_shape(job, self.renderer.render(job.chat)[0], self.tokenizer, self.renderer.template)
        return shape, answer_grammar(shape, self.tokenizer)

    def ids(self, text):
        """As the model would write it, with a token for each tag that has one."""
        return self._backend.encode(text, add_special_tokens=False).ids

    @property
    def _backend(self):
        from intarsia_runtime.checkpoints.vocabulary import read_tokenizer

        return read_tokenizer(self.family.checkpoint.folder)

    def allows(self, grammar, text):
        """Whether the text can be a whole answer."""
        grammar = grammar.copy()
        for token_id in self.ids(text):
            if grammar.is_complete or token_id not in allowed_ids(grammar):
                return False
            grammar.accept(token_id)
        return grammar.is_complete or self.end_id in allowed_ids(grammar)

    def events(self, shape, token_ids, finish_reason="stop", stops=()):
        """One for each token."""
        detokenizer, events = Detokenizer(stops), []
        parser = AnswerParser(shape, 0, detokenizer)
        for number, token_id in enumerate(token_ids, 1):
            tokens, reason = Tokens(token_ids=[token_id]), finish_reason if number == len(token_ids) else ""
            tokens.finish_reason = parser.push(token_id, self.tokenizer.token_bytes(token_id), reason, tokens)
            events.append(Event(tokens=tokens))
            if detokenizer.has_stopped:
                break
        return events

    def read(self, shape, text, **options):
        return folded(self.events(shape, [*self.ids(text), self.end_id], **options)).choices[0]


def folded(events):
    return Result.from_events("job", events)


def allowed_ids(grammar):
    return np.flatnonzero(np.unpackbits(grammar.mask().view(np.uint8), bitorder="little"))
