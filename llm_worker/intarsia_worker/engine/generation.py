"""One choice of one job: how its tokens are drawn, and what they add to its answer."""

import time
from collections.abc import Collection, Iterable
from itertools import takewhile

from intarsia.errors import IntarsiaError, prompt_too_long
from intarsia.tensors import FloatArray
from intarsia.v1.jobs_pb2 import Logprob, Logprobs, Sampling, Tokens
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.drafting.source_text import SourceText
from intarsia_worker.engine.penalties import Penalties
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.protocol import Request
from intarsia_worker.engine.repeats import Repeats
from intarsia_worker.engine.sampler import Draw, Sampled
from intarsia_worker.engine.sequence import Sequence
from intarsia_worker.text.answer_parser import AnswerParser
from intarsia_worker.text.answer_shape import AnswerShape
from intarsia_worker.text.detokenizer import Detokenizer
from intarsia_worker.text.grammar import Constraint


class Generation:
    """All its state follows from the job and its tokens, so another worker can rebuild it with `replay`."""

    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        tokenizer: Tokenizer,
        *,
        max_total_tokens: int,
        stop_token_ids: Iterable[int] = (),
        choice: int = 0,
        grammar: Constraint | None = None,
        is_live: bool = True,
        strips_first_space: bool = False,
        shape: AnswerShape | None = None,
        source: SourceText | None = None,
    ) -> None:
        self.prompt = prompt
        self.choice = choice
        self.sequence = Sequence(list(prompt.token_ids), prompt.slots, prompt.salt, is_live)
        self.tokenizer = tokenizer
        self.source = source
        self.finish_reason = ""
        self.error: IntarsiaError | None = None
        self.state: FloatArray | None = None
        self.first_token_at = self.last_token_at = 0.0
        self._sampling = sampling
        self._grammar = grammar
        # A grammar has nothing to follow an end token with, so there `ignore_eos` cannot hold.
        end_ids = () if sampling.ignore_eos and not grammar else stop_token_ids
        # A stop string cannot be found in the text if it is a control token that the text leaves out.
        controls = tokenizer.control_tokens
        named_ids = (controls[name].id for stop in sampling.stop if (name := stop.strip()) in controls)
        self._stop_token_ids = {*end_ids, *named_ids, *sampling.stop_token_ids}
        shows_controls = sampling.HasField("skip_special_tokens") and not sampling.skip_special_tokens
        self._spell = tokenizer.spelling if shows_controls else tokenizer.token_bytes
        self._detokenizer = Detokenizer(
            list(sampling.stop), strips_first_space, sampling.include_stop_str_in_output
        )
        self._parser = shape and AnswerParser(shape, choice, self._detokenizer)
        self._repeats = Repeats.of() if sampling.repetition_detection.max_pattern_size else None
        self._unsent = Tokens(choice=choice)
        self._max_total_tokens = max_total_tokens
        if sampling.HasField("max_tokens"):
            self._max_total_tokens = min(max_total_tokens, len(prompt.token_ids) + sampling.max_tokens)
        self._penalties = Penalties.at_start(sampling, prompt.token_ids)

    @property
    def num_tokens_left(self) -> int:
        return self._max_total_tokens - len(self.sequence.token_ids)

    @property
    def is_over(self) -> bool:
        return bool(self.finish_reason or self.error)

    def replay(self, token_ids: Iterable[int]) -> None:
        """Catch up with tokens that are in the job's log already."""
        for token_id in token_ids:
            self._append(token_id, Tokens())

    def draw(self) -> Draw:
        """For the next token."""
        return self._draw(self._grammar, self._penalties, len(self.sequence.token_ids))

    def accept(self, sampled: Sampled) -> None:
        if sampled.token_id < 0:
            raise IntarsiaError("the model's output is not finite; a higher --precision may help")
        self._append(sampled.token_id, self._unsent)
        self._unsent.token_ids.append(sampled.token_id)
        self._unsent.finish_reason = self.finish_reason
        if self._sampling.HasField("logprobs"):
            top = [self._logprob(*alternative) for alternative in sampled.top]
            chosen = self._logprob(sampled.token_id, sampled.logprob)
            self._unsent.logprobs.append(Logprobs(chosen=chosen, top=top))
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at

    def end_with(self, state: FloatArray) -> None:
        """A decoder that `pools` gives this, and no token."""
        self.state = state
        self.finish_reason = self._unsent.finish_reason = "stop"

    def record_prediction(self, predicted: list[int], num_new: int) -> None:
        """`predicted` were guesses at the last `num_new` tokens, of which the step gave one anyway."""
        pairs = zip(predicted, self.sequence.token_ids[-num_new:], strict=False)
        num_right = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        self._unsent.accepted_prediction_tokens += min(num_right, num_new - 1)
        self._unsent.rejected_prediction_tokens += len(predicted) - num_right

    def take_unsent(self) -> Tokens:
        unsent, self._unsent = self._unsent, Tokens(choice=self.choice)
        return unsent

    def _append(self, token_id: int, out: Tokens) -> None:
        self.sequence.token_ids.append(token_id)
        self._penalties = self._penalties.after(token_id)
        is_stop_token = token_id in self._stop_token_ids
        if self._grammar and not is_stop_token:
            self._grammar.accept(token_id)
        self._repeats = self._repeats and self._repeats.after(token_id)
        if is_stop_token or (self._grammar and self._grammar.is_complete):
            self.finish_reason = "stop"
        elif self.num_tokens_left <= 0:
            self.finish_reason = "length"
        elif self._repeats and self._repeats.is_loop(self._sampling.repetition_detection):
            self.finish_reason = "repetition"
        is_left_out = is_stop_token and not self._sampling.include_stop_str_in_output
        token_bytes = b"" if is_left_out else self._spell(token_id)
        if self._parser:
            self.finish_reason = self._parser.push(token_id, token_bytes, self.finish_reason, out)
        else:
            out.text += self._detokenizer.push(token_bytes, is_last=bool(self.finish_reason))
        if self._detokenizer.has_stopped:
            self.finish_reason, out.stop_string = "stop", self._detokenizer.stop_string

    def _draw(self, grammar: Constraint | None, penalties: Penalties, position: int) -> Draw:
        sampling, (bias_ids, bias_values) = self._sampling, penalties.biases()
        return Draw(
            num_logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
            repeated_ids=penalties.repeated_ids,
            repetition_penalty=penalties.repetition,
            bias_ids=bias_ids if len(bias_ids) else None,
            bias_values=bias_values,
            allowed=grammar.mask() if grammar else None,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p if sampling.HasField("top_p") else 1.0,
            min_p=sampling.min_p,
            noise_key=(sampling.seed, self.choice, position),
        )

    def _logprob(self, token_id: int, logprob: float) -> Logprob:
        return Logprob(token_id=token_id, token_bytes=self._spell(token_id), logprob=logprob)


class Lookahead:
    """The draws that would follow drafted tokens. It leaves no trace in the generation."""

    def __init__(self, generation: Generation) -> None:
        self.position = len(generation.sequence.token_ids)
        self.token_ids: list[int] = []
        self.draws = [generation.draw()]  # for the next token, then for the one after each of those
        self._generation = generation
        self._grammar, self._penalties = generation._grammar, generation._penalties

    def push(self, token_id: int) -> bool:
        """Refuses a token that is not allowed or would end the answer, and is then of no more use."""
        generation, allowed = self._generation, self.draws[-1].allowed
        if token_id in generation._stop_token_ids:
            return False
        try:
            if self._grammar and allowed is not None:
                if not allowed[token_id // 32] >> (token_id % 32) & 1:
                    return False
                self._grammar = self._grammar if self.token_ids else self._grammar.copy()
                self._grammar.accept(token_id)
                if self._grammar.is_complete:
                    return False
            self._penalties = self._penalties.after(token_id)
            position = self.position + len(self.draws)
            self.draws.append(generation._draw(self._grammar, self._penalties, position))
        except IntarsiaError:  # the answer may never come this way
            return False
        self.token_ids.append(token_id)
        return True


def generations_of(
    request: Request,
    tokenizer: Tokenizer,
    max_model_len: int,
    stop_token_ids: Collection[int],
    source: SourceText | None = None,
) -> list[Generation]:
    """One for each choice, caught up with the tokens that it has already."""
    generations = []
    for choice, token_ids in request.choices.items():
        grammar = request.own_grammars[choice] if request.own_grammars else request.grammar
        generation = Generation(
            request.prompt,
            request.sampling,
            tokenizer,
            max_total_tokens=max_model_len,
            stop_token_ids=stop_token_ids,
            choice=choice,
            source=source,
            grammar=grammar and grammar.copy(),
            is_live=request.is_live,
            strips_first_space=request.strips_first_space,
            shape=request.shape,
        )
        generation.replay(token_ids)
        if generation.is_over:  # the engine that made those tokens had a longer context
            raise prompt_too_long(len(generation.sequence.token_ids), max_model_len - 1)
        generations.append(generation)
    return generations
