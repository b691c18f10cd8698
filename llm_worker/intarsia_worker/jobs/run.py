"""One claimed job, from its stored bytes to its final event."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable

from intarsia.errors import IntarsiaError, InvalidRequest, Unavailable, wrong_task
from intarsia.jobs.builder import validate_job
from intarsia.jobs.formats import parse_stored
from intarsia.jobs.results import Choice, Result
from intarsia.queue.consumer import Lease
from intarsia.schemas.repair import enforceable_schema
from intarsia.telemetry import tracing
from intarsia.transport.rpc import error_message
from intarsia.v1.common_pb2 import PRIORITY_BATCH, Tensor
from intarsia.v1.fleet_pb2 import TASK_EMBED, TASK_GENERATE
from intarsia.v1.jobs_pb2 import Event, Final, Job, Started, Timeline
from intarsia_runtime.models.layers import state_floats
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.protocol import Progress, Request
from intarsia_worker.jobs.next_turn import may_go_on, next_turn
from intarsia_worker.jobs.prompt_loader import PromptLoader, check_ids
from intarsia_worker.jobs.services import Services
from intarsia_worker.jobs.shaping import answer_shape, strips_first_space
from intarsia_worker.text.answer_grammar import answer_grammar
from intarsia_worker.text.answer_shape import AnswerShape
from intarsia_worker.text.given_answer import GivenAnswer, given_answers
from intarsia_worker.text.grammar import Constraint, Grammar, grammar_tokenizer

log = logging.getLogger(__name__)

# A job with no encoder is put back for a tenth of its age, so a long outage does not keep workers busy.
MIN_REQUEUE_SECONDS = 1.0
MAX_REQUEUE_SECONDS = 10.0
# A job loses its strikes once its choices have gained this many tokens each. The first token comes from the
# prefill, so it does not show that the job can decode.
PROGRESS_TOKENS = 16


class JobRun:
    def __init__(self, lease: Lease, services: Services, may_hold: Callable[[], bool]) -> None:
        self.lease = lease
        self.job = Job()
        self._services = services
        self._log = logging.LoggerAdapter(log, {"job_id": lease.job_id})
        self._result = Result(lease.job_id)
        self._started: Started | None = None
        self._grammar: Grammar | None = None
        self._unenforced: list[str] = []
        self._request: Request | None = None
        self._vector: Tensor | None = None
        self._num_new_tokens = 0
        self._first_token_at = 0.0
        self._num_unfinished = 0
        self._ended: asyncio.Future[IntarsiaError | None] = asyncio.get_running_loop().create_future()
        self._timeline = Timeline(queue_seconds=lease.age_seconds, backend=services.engine.limits.backend)
        self._loader = PromptLoader(lease, services, self._timeline, may_hold)
        self._claimed_at, self._accepted_at = time.monotonic(), time.time() - lease.age_seconds
        try:
            self._read_stored()
        except IntarsiaError as error:
            self._ended.set_result(error)

    @property
    def is_live(self) -> bool:
        return self.job.priority != PRIORITY_BATCH

    @property
    def num_choices(self) -> int:
        return self.job.sampling.n or 1

    @property
    def awaits_images(self) -> bool:
        return self._loader.awaits_images

    async def run(self) -> None:
        """Ends by finishing the job or handing it over."""
        with tracing.operation("job", "CONSUMER", self.job.trace_context):
            await self._run()

    async def _run(self) -> None:
        try:
            if not self._ended.done():
                await self._start()
            if isinstance(outcome := await self._ended, Unavailable):  # the engine has lost its server
                raise outcome
            self._finish(outcome)
        except Unavailable as error:
            self._log.debug("back to the queue: %s", error)
            delay = min(max(MIN_REQUEUE_SECONDS, self.lease.age_seconds / 10), MAX_REQUEUE_SECONDS)
            self._services.keeper.hand_over(self.lease, delay)
        except IntarsiaError as error:
            self._finish(error)
        except Exception as error:
            self._log.exception("the job failed")
            self._finish(
                IntarsiaError(f"the worker failed on this job ({type(error).__name__}); see its log")
            )
        finally:
            if self._request:
                self._services.engine.abort(self._request)

    def _read_stored(self) -> None:
        self.job = parse_stored(Job, self.lease.payload)
        validate_job(self.job)
        if self.job.model != self._services.settings.model:
            raise InvalidRequest(f"the job is for {self.job.model!r}, but is in another model's queue")
        own = TASK_EMBED if self._services.embedder else TASK_GENERATE
        if own != (wanted := TASK_EMBED if self.job.HasField("embedded") else TASK_GENERATE):
            raise wrong_task(self.job.model, own, wanted)
        if not self.job.sampling.HasField("seed"):
            self.job.sampling.seed = int.from_bytes(hashlib.sha256(self.lease.job_id.encode()).digest()[:7])
        for name, value in self._services.family.default_sampling.items():
            if name in self.job.sampling.from_checkpoint:
                setattr(self.job.sampling, name, value)
        for data in self.lease.events:
            event = parse_stored(Event, data)
            self._result.add(event)
            if event.HasField("started"):
                self._started = event.started

    async def _start(self) -> None:
        services, sampling = self._services, self.job.sampling
        if self._started:
            services.metrics.count("resumptions")
            self._log.info("resuming after %d tokens", self._result.usage.completion_tokens)
        if not self._unfinished_choices():  # only the final event is missing, which needs no image
            self._ended.set_result(None)
            return
        self._loader.given_schema = sampling.json_schema  # before `_compile_schema` rewrites it
        if self.job.only_counts:
            self._result.usage = await self._loader.count(self.job)
            self._ended.set_result(None)
            return
        check_ids(sampling.logit_bias, services.family.decoder.vocab_size, "logit_bias")
        check_ids(sampling.stop_token_ids, services.family.decoder.vocab_size, "stop_token_ids")
        if sampling.json_schema or self.job.chat.tools:
            await services.schemas.check(self.job, services.renderer.template.tool_support)
        if sampling.json_schema:
            await asyncio.to_thread(self._compile_schema)
        await self._loader.load(self.job, self._started, self._generate)

    def _compile_schema(self) -> None:
        sampling, chat = self.job.sampling, self.job.chat
        sampling.json_schema, keywords = enforceable_schema(sampling.json_schema)
        self._unenforced = [f"response_format.json_schema.schema.{keyword}" for keyword in keywords]
        begun = "".join(part.text for part in chat.messages[-1].parts) if chat.continue_final_message else ""
        tokenizer = grammar_tokenizer(self._services.tokenizer)
        self._grammar = Grammar.from_json_schema(sampling.json_schema, tokenizer, begun)

    async def _generate(self, prompt: Prompt, hashes: list[str]) -> None:
        image_tokens = sum(slot.rows for slot in prompt.slots)
        if self._started and self._started.prompt_tokens != len(prompt.token_ids):
            if self._result.choices:
                raise IntarsiaError("the job cannot go on: this worker gives its prompt another length")
            # Nothing was written from the other prompt. The final event corrects the counts of `started`.
            self._result.usage.prompt_tokens = len(prompt.token_ids)
            self._result.usage.image_tokens = image_tokens
        choices = self._unfinished_choices()
        self._num_unfinished = len(choices)
        is_spaced = strips_first_space(self.job, prompt.token_ids, self._services.tokenizer)
        grammar: Constraint | None
        given: list[GivenAnswer] = []
        if self.job.sampling.forced_text or self.job.sampling.options:
            given = await asyncio.to_thread(
                given_answers, self.job.sampling, self._services.tokenizer, is_spaced
            )
            shape, grammar = None, given[0]
        else:
            is_slow = self.job.chat.tools or self._grammar
            shape, grammar = await asyncio.to_thread(self._plan, prompt) if is_slow else self._plan(prompt)
        self._request = Request(
            prompt,
            self.job.sampling,
            grammar,
            choices,
            self.is_live,
            self._on_progress,
            strips_first_space=is_spaced,
            shape=None if shape and shape.is_plain else shape,
            own_grammars=given,
            answer_recurs=self.is_live and not given and self._template_keeps_answer(),
            stored_at=self._accepted_at if self.is_live and not self.job.leaves_no_prefix else None,
        )
        await self._services.engine.add(self._request)
        if self._started is None:
            started = Started(
                prompt_tokens=len(prompt.token_ids),
                image_tokens=image_tokens,
                content_hashes=hashes,
                ignored_fields=[
                    *(shape.ignored_fields if shape else ()),
                    *self._unenforced,
                    *(["ignore_eos"] if grammar and self.job.sampling.ignore_eos else ()),
                    *self._loader.ignored_fields,
                ],
            )
            self._append(Event(started=started))

    def _template_keeps_answer(self) -> bool:
        """Templates drop a turn's thought once the user speaks again, but not among calls and results."""
        is_plain_chat = self.job.HasField("chat") and not self.job.chat.tools
        return not (is_plain_chat and self._services.renderer.template.thinks)

    def _expect_next_turn(self) -> None:
        services, choices = self._services, self._result.choices
        is_recurrent = state_floats(services.family.decoder.layers)
        if not (is_recurrent and self._request and self.is_live and may_go_on(self.job, choices)):
            return
        prompt = self._request.prompt

        def expect(rendered: asyncio.Future[list[int]]) -> None:
            if not rendered.cancelled() and rendered.result():
                services.engine.expect(prompt, rendered.result())

        arguments = (self.job.chat, choices[0], self._loader.stream, prompt, services.renderer)
        asyncio.get_running_loop().run_in_executor(None, next_turn, *arguments).add_done_callback(expect)

    def _plan(self, prompt: Prompt) -> tuple[AnswerShape | None, Grammar | None]:
        """Token ids went through no template, so their answer has no parts."""
        tokenizer = self._services.tokenizer
        if not self.job.HasField("chat"):
            return None, self._grammar
        shape = answer_shape(self.job, prompt.token_ids, tokenizer, self._services.renderer.template)
        return shape, answer_grammar(shape, tokenizer) or self._grammar

    def _unfinished_choices(self) -> dict[int, list[int]]:
        """Each with its logged tokens."""
        logged = self._result.choices
        choices = [*logged, *map(Choice, range(len(logged), self.num_choices))]
        return {choice.index: list(choice.token_ids) for choice in choices if not choice.finish_reason}

    def _on_progress(self, progress: Progress) -> None:
        if self._ended.done():
            return
        usage = self._result.usage
        usage.cached_tokens = min(progress.cached_tokens, usage.prompt_tokens)
        if progress.tokens.token_ids:
            self._first_token_at = self._first_token_at or time.monotonic()
            self._num_new_tokens += len(progress.tokens.token_ids)
            self.lease.has_progressed = self._num_new_tokens >= PROGRESS_TOKENS * self.num_choices
            if not self._result.choices:
                waited = self.lease.age_seconds + self._first_token_at - self._claimed_at
                self._services.metrics.observe("time_to_first_token_seconds", waited)
            self._append(Event(tokens=progress.tokens))
        if progress.state is not None and (embedder := self._services.embedder):
            try:
                self._vector = embedder.family.vector_of(progress.state, self.job.embedded.dimensions)
            except IntarsiaError as error:
                self._ended.set_result(error)
                return
        self._num_unfinished -= bool(progress.tokens.finish_reason)
        if progress.error or not self._num_unfinished:
            self.lease.lost_server = progress.lost_server
            self._ended.set_result(progress.error)

    def _append(self, event: Event) -> None:
        self._result.add(event)
        self._services.keeper.append(self.lease, event)

    def _finish(self, error: IntarsiaError | None) -> None:
        usage, timeline, metrics = self._result.usage, self._timeline, self._services.metrics
        if self._first_token_at:
            timeline.prefill_seconds = max(0, self._first_token_at - self._loader.ready_at)
            timeline.decode_seconds = time.monotonic() - self._first_token_at
        final = Final(error=error_message(error) if error else None, usage=usage, timeline=timeline)
        if self._vector:
            final.MergeFrom(Final(vector=self._vector, is_truncated=self._loader.is_truncated))
        self._services.keeper.append(self.lease, Event(final=final))
        tracing.record_job(self.lease.job_id, final, self._claimed_at)
        metrics.count("jobs_finished", outcome=error.code if error else "completed")
        metrics.count("prompt_tokens", 0 if self.job.only_counts else usage.prompt_tokens)
        metrics.count("prefix_cached_tokens", usage.cached_tokens)
        metrics.observe("queue_wait_seconds", self.lease.age_seconds)
        self._log.debug("finished: %s", error or "completed")
        if not error:
            self._expect_next_turn()
