"""The two things that copying asks of a model: to answer freely, and to score given answers."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.results import Choice, Result
from intarsia.jobs.scoring import log_likelihoods, scoring_jobs
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia.v1.jobs_pb2 import Chat, Message, Part, Sampling

Run = Callable[[list[Submission]], Awaitable[list[Result]]]

FREE_TOKENS = 24


class Asker:
    """`turns` are the user's and the model's by turns. Both methods raise what a job failed with."""

    def __init__(self, settings: Settings, run: Run) -> None:
        self._builder, self._run = JobBuilder(settings, settings.model), run

    async def write(self, turns: Sequence[str]) -> Choice:
        """With the likeliest tokens at each step."""
        sampling = Sampling(max_tokens=FREE_TOKENS, temperature=0, logprobs=20)
        job = self._builder.chat(_messages(turns), sampling, PRIORITY_BATCH, Chat(reasoning_effort="none"))
        [result] = await self._run([job])
        if result.error:
            raise result.error
        return result.choices[0]

    async def score(self, turns: Sequence[str], options: Iterable[str]) -> dict[str, float]:
        """The log likelihood of each."""
        distinct = sorted(set(options))
        jobs = scoring_jobs(self._builder, _messages(turns), distinct, PRIORITY_BATCH)
        return dict(zip(distinct, log_likelihoods(await self._run(jobs) if jobs else []), strict=True))


def _messages(turns: Sequence[str]) -> list[Message]:
    texts = (turn.encode(errors="replace").decode() for turn in turns)
    return [
        Message(role="assistant" if number % 2 else "user", parts=[Part(text=text)])
        for number, text in enumerate(texts)
    ]
