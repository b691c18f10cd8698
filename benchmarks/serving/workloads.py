"""What one round of each workload sends and times."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise
from statistics import fmean

from benchmarks.serving.client import Answer
from benchmarks.serving.config import BenchmarkError
from benchmarks.serving.inputs import (
    LabelledQuestion,
    Pictures,
    image_question,
    long_text,
    resized,
    writing_prompt,
)
from benchmarks.serving.pages import SamplePage
from benchmarks.serving.process import ProcessTree
from benchmarks.serving.results import ServerResult
from benchmarks.serving.server import Server

REQUESTS_PER_ROUND = 4
REPEAT_DISTANCE = 10
SHORT_TOKENS = 4
DECODE_TOKENS = 100
# By stream count. Three rounds never share a prompt, which a cache or a drafter could remember.
FIRST_PROMPT = {1: 0, 8: 3, 32: 27}
FIRST_STALL_PROMPT = 123
STALL_IMAGES = 2
STALL_STREAM_TOKENS = 200
CATALOGUE_IMAGES = 20
CATALOGUE_QUESTIONS = 4
CATALOGUE_CONCURRENCY = 8
CATALOGUE_TOKENS = 16
PAGE_PROMPT = "Convert this page to docling."
PAGE_TOKENS = 2500
PAGE_CONCURRENCY = 8
LARGE_PHOTO_SIZE = (1024, 768)
LARGE_PREFILL_TOKENS = 4000
LARGE_CONTEXT_TOKENS = 8000
FIRST_PREFIX_SEED = 1000  # apart from those of large-prefill
HOT = 1.0  # random weights repeat themselves when greedy, and drafts would then be accepted
ACCURACY_TOKENS = 20
IDLE_SETTLE_S = 2.0
IDLE_WINDOW_S = 15.0  # each process counts its CPU time in ticks of 10 ms


@dataclass
class Trial:
    """One server's way through the workloads."""

    server: Server
    result: ServerResult
    pictures: Pictures
    questions: Sequence[LabelledQuestion]
    budget_s: float
    pages: Sequence[SamplePage] = ()
    has_small_images: bool = True
    text_only: bool = False  # questions about an image are sent without it
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=REPEAT_DISTANCE + 1))
    _new_images: Iterator[int] = field(default_factory=count)
    _image_questions: Iterator[int] = field(default_factory=count)

    @property
    def tree(self) -> ProcessTree:
        if self.server.tree is None:
            raise BenchmarkError("needs a launch command, not a URL")
        return self.server.tree

    def image_body(self, image_url: str) -> bytes:
        question = image_question(next(self._image_questions))
        return self.server.body(question, None if self.text_only else image_url, SHORT_TOKENS)

    async def ask_about(self, image_url: str) -> float:
        answer = await self.server.send(self.image_body(image_url))
        self.recent.append(image_url)
        return answer.first_token_s

    async def ask_about_new_image(self) -> float:
        return await self.ask_about(self.pictures["new", next(self._new_images)])

    async def fill_recent(self) -> None:
        while len(self.recent) <= REPEAT_DISTANCE:
            await self.ask_about_new_image()

    def page_body(self, page: SamplePage) -> bytes:
        image = page.pdf if self.server.spec.reads_pdfs else page.png
        return self.server.body(PAGE_PROMPT, image, PAGE_TOKENS, may_end=True)

    async def warm_up(self) -> None:
        if not self.has_small_images:  # a peer would take as long over any picture as over a timed one
            return await self.server.drain()
        answer = await self.server.send(self.image_body(self.pictures["warm-up"]))
        self.result.prompt_tokens = answer.prompt_tokens
        return None


async def cold(trial: Trial, _round_index: int) -> None:
    for _ in range(REQUESTS_PER_ROUND):
        trial.result.add("cold", await trial.ask_about_new_image())


async def repeat(trial: Trial, _round_index: int) -> None:
    await trial.fill_recent()
    for _ in range(REQUESTS_PER_ROUND):
        trial.result.add("repeat", await trial.ask_about(trial.recent[0]))


async def start(trial: Trial, round_index: int) -> None:
    # A new image, so that stored state does not shorten the first answer.
    body = trial.image_body(trial.pictures["start", round_index])
    trial.tree.stop()
    launched_at = time.perf_counter()
    await trial.server.start()
    answer = await trial.server.send(body)
    trial.result.add("start", answer.ended_at - launched_at)


async def restart(trial: Trial, round_index: int) -> None:
    """Also yields a sample of `start`, whose request is the warm-up after the restart."""
    await trial.fill_recent()
    await start(trial, round_index)
    for _ in range(REQUESTS_PER_ROUND):
        trial.result.add("restart", await trial.ask_about(trial.recent[0]))


async def _load(
    trial: Trial, row: str, bodies: Sequence[bytes], concurrency: int
) -> tuple[list[Answer], float]:
    """Send `bodies`, `concurrency` at a time; return the answers and the seconds they took.

    A serial server is cut off at its first answer past the budget. It has no batch to fill and no
    cache to warm, so its rate over a part of the load is its rate over all of it.
    """
    slots = asyncio.Semaphore(concurrency)

    async def send(body: bytes) -> Answer:
        async with slots:
            return await trial.server.send(body)

    started_at = time.perf_counter()
    tasks = [asyncio.create_task(send(body)) for body in bodies]
    answers: list[Answer] = []
    try:
        for finished in asyncio.as_completed(tasks):
            answers.append(await finished)
            if trial.server.spec.serial and answers[-1].ended_at - started_at > trial.budget_s:
                break
    finally:
        await _cancel(tasks)
    if len(answers) < len(bodies):
        trial.result.notes[row] = f"rate over the first {len(answers)} of {len(bodies)} requests"
        await trial.server.drain()
    return answers, answers[-1].ended_at - started_at


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def decode(
    streams: int, trial: Trial, round_index: int, prefix: str = "", temperature: float = 0
) -> None:
    row = f"{prefix}decode-{streams}"
    first = FIRST_PROMPT[streams] + streams * round_index
    bodies = [
        trial.server.body(writing_prompt(first + index), None, DECODE_TOKENS, temperature=temperature)
        for index in range(streams)
    ]
    answers, seconds = await _load(trial, row, bodies, streams)
    if short := sum(answer.completion_tokens != DECODE_TOKENS for answer in answers):
        trial.result.notes[row] = f"{short} of {len(answers)} streams were not {DECODE_TOKENS} tokens long"
    trial.result.add(row, sum(answer.completion_tokens for answer in answers) / seconds)
    trial.result.answers.setdefault(row, []).append(answers[0].text)


def longest_gap(streams: Sequence[Sequence[float]], images: Sequence[Answer]) -> float | None:
    """The longest wait between two chunks of one stream while images were being served.

    None if no image was answered during a stream: a server that makes images wait for the stream's end
    shows no gap, but has not done the work either.
    """
    gaps = [gap for times in streams for gap in pairwise(times)]
    answered = [image.sent_at + image.first_token_s for image in images]
    if not any(before <= moment <= after for before, after in gaps for moment in answered):
        return None
    return max(
        after - before for before, after in gaps if after >= images[0].sent_at and before <= answered[-1]
    )


async def stall(trial: Trial, round_index: int) -> None:
    if trial.server.spec.serial:
        raise BenchmarkError("serves one request at a time, so images wait for the stream to end")
    bodies = [trial.image_body(trial.pictures["stall", round_index, index]) for index in range(STALL_IMAGES)]
    prompts = count(FIRST_STALL_PROMPT + 3 * round_index)
    streams: list[list[float]] = []
    images: list[Answer] = []
    chunk_arrived = asyncio.Event()

    def on_content() -> None:
        streams[-1].append(time.perf_counter())
        chunk_arrived.set()

    async def keep_streaming() -> None:
        while True:
            body = trial.server.body(writing_prompt(next(prompts)), None, STALL_STREAM_TOKENS)
            streams.append([])
            if not (await trial.server.send(body, on_content)).text:
                raise BenchmarkError("the stream had no text")

    async def send_images() -> None:
        await chunk_arrived.wait()
        for body in bodies:
            images.append(await trial.server.send(body))
        chunk_arrived.clear()
        await chunk_arrived.wait()  # closes the gap that the last image opened

    tasks = [asyncio.create_task(keep_streaming()), asyncio.create_task(send_images())]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        await _cancel(tasks)
    gap = longest_gap(streams, images)
    if gap is None:
        raise BenchmarkError("answered no image while a stream was running")
    trial.result.add("stall", gap)
    for image in images:
        trial.result.add("stall-image", image.first_token_s)


async def catalogue(trial: Trial, round_index: int) -> None:
    bodies = [
        trial.server.body(
            image_question(question), trial.pictures["catalogue", round_index, image], CATALOGUE_TOKENS
        )
        for image in range(CATALOGUE_IMAGES)
        for question in range(CATALOGUE_QUESTIONS)
    ]
    random.Random(round_index).shuffle(bodies)
    answers, seconds = await _load(trial, "catalogue", bodies, CATALOGUE_CONCURRENCY)
    trial.result.add("catalogue", len(answers) / seconds)


async def page(trial: Trial, _round_index: int) -> None:
    """Gives means, since pages differ in length and two servers' medians may be of different pages."""
    answers = [await trial.server.send(trial.page_body(each)) for each in trial.pages if each.has_text]
    if not answers:
        raise BenchmarkError("no page has a text layer")
    trial.result.add("page", fmean(answer.ended_at - answer.sent_at for answer in answers))
    trial.result.add("page-first-token", fmean(answer.first_token_s for answer in answers))
    trial.result.answers["page"] = [answer.text for answer in answers]
    trial.result.prompt_tokens = answers[-1].prompt_tokens


async def pages(trial: Trial, _round_index: int) -> None:
    if "page" in trial.result.samples:
        if trial.server.tree is None:
            raise BenchmarkError("it has seen these pages, and cannot be restarted")
        await trial.server.forget()
    answers, seconds = await _load(trial, "pages", list(map(trial.page_body, trial.pages)), PAGE_CONCURRENCY)
    trial.result.add("pages", len(answers) / seconds)
    trial.result.answers["pages"] = [answer.text for answer in answers]


def _photo_body(trial: Trial, round_index: int, question: int) -> bytes:
    image = {"url": resized(trial.pictures["large", round_index], LARGE_PHOTO_SIZE), "detail": "high"}
    return trial.server.body(image_question(question), image, SHORT_TOKENS, temperature=HOT)


async def large_photo(trial: Trial, round_index: int, row: str = "large-photo") -> None:
    answer = await trial.server.send(_photo_body(trial, round_index, 0))
    trial.result.add(row, answer.first_token_s)
    trial.result.prompt_tokens = answer.prompt_tokens


async def hybrid_photo(trial: Trial, round_index: int) -> None:
    """Also yields a sample of `hybrid-again`: a second question about the same photo."""
    await large_photo(trial, round_index, "hybrid-photo")
    answer = await trial.server.send(_photo_body(trial, round_index, 1))
    trial.result.add("hybrid-again", answer.first_token_s)


async def large_prefill(trial: Trial, round_index: int, row: str = "large-prefill") -> None:
    body = trial.server.body(
        long_text(LARGE_PREFILL_TOKENS, round_index), None, SHORT_TOKENS, temperature=HOT
    )
    trial.result.add(row, (await trial.server.send(body)).first_token_s)


async def large_decode_long(trial: Trial, round_index: int) -> None:
    """Timed from the first token, so that the prefill does not count."""
    body = trial.server.body(
        long_text(LARGE_CONTEXT_TOKENS, round_index), None, DECODE_TOKENS, temperature=HOT
    )
    answer = await trial.server.send(body)
    seconds = answer.ended_at - answer.sent_at - answer.first_token_s
    trial.result.add("large-decode-long", (answer.completion_tokens - 1) / seconds)


async def large_memory(trial: Trial, _round_index: int) -> None:
    trial.result.add("large-memory", trial.tree.pss_bytes() / 1e9)


async def large_prefix(trial: Trial, round_index: int) -> None:
    """Also yields a sample of `large-prefix-new`: the first question about the text, before the restart."""
    text = long_text(LARGE_PREFILL_TOKENS, FIRST_PREFIX_SEED + round_index)
    new, seen = (
        trial.server.body(f"{text}\n\n{writing_prompt(number)}", None, SHORT_TOKENS, temperature=HOT)
        for number in range(2)
    )
    tree = trial.tree
    trial.result.add("large-prefix-new", (await trial.server.send(new)).first_token_s)
    tree.stop()
    await trial.server.start()
    trial.result.add("large-prefix", (await trial.server.send(seen)).first_token_s)


async def accuracy(trial: Trial, _round_index: int) -> None:
    # One at a time: in a batch, rounding and so the answer may depend on the neighbours.
    texts = trial.result.answers["accuracy"] = []
    for item in trial.questions:
        body = trial.server.body(item.question, item.image_url, ACCURACY_TOKENS, may_end=True)
        texts.append((await trial.server.send(body)).text)
    trial.result.add(
        "accuracy", sum(item.is_right(text) for item, text in zip(trial.questions, texts, strict=True))
    )


async def memory(trial: Trial, _round_index: int) -> None:
    tree = trial.tree
    await trial.ask_about_new_image()  # brings back any weights that were paged out during the pauses
    trial.result.add("memory", tree.pss_bytes() / 1e9)


async def idle(trial: Trial, _round_index: int) -> None:
    tree = trial.tree
    await asyncio.sleep(IDLE_SETTLE_S)
    cpu_before, started_at = tree.cpu_seconds(), time.perf_counter()
    await asyncio.sleep(IDLE_WINDOW_S)
    trial.result.add("idle", 100 * (tree.cpu_seconds() - cpu_before) / (time.perf_counter() - started_at))


@dataclass(frozen=True)
class Workload:
    run_round: Callable[[Trial, int], Awaitable[None]]
    once: bool = False
    budgeted: bool = True


PAGE_WORKLOADS = ["page", "pages"]
# In running order: repeat and restart reuse the images that cold has sent, and memory follows the loads.
WORKLOADS = {
    "cold": Workload(cold, budgeted=False),
    "repeat": Workload(repeat),
    "restart": Workload(restart),
    "start": Workload(start),
    "decode-1": Workload(partial(decode, 1)),
    "decode-8": Workload(partial(decode, 8)),
    "decode-32": Workload(partial(decode, 32)),
    "stall": Workload(stall),
    "catalogue": Workload(catalogue),
    "page": Workload(page, once=True),
    "pages": Workload(pages, once=True),
    "large-photo": Workload(large_photo),
    "large-prefill": Workload(large_prefill),
    "large-decode-1": Workload(partial(decode, 1, prefix="large-", temperature=HOT)),
    "large-decode-8": Workload(partial(decode, 8, prefix="large-", temperature=HOT)),
    "large-decode-long": Workload(large_decode_long),
    "large-memory": Workload(large_memory, once=True),
    "large-prefix": Workload(large_prefix),
    "hybrid-photo": Workload(hybrid_photo),
    "hybrid-decode-1": Workload(partial(decode, 1, prefix="hybrid-", temperature=HOT)),
    "hybrid-decode-8": Workload(partial(decode, 8, prefix="hybrid-", temperature=HOT)),
    "experts-prefill": Workload(partial(large_prefill, row="experts-prefill")),
    "experts-decode-1": Workload(partial(decode, 1, prefix="experts-", temperature=HOT)),
    "experts-decode-8": Workload(partial(decode, 8, prefix="experts-", temperature=HOT)),
    "gemma-photo": Workload(partial(large_photo, row="gemma-photo")),
    "gemma-decode-1": Workload(partial(decode, 1, prefix="gemma-", temperature=HOT)),
    "accuracy": Workload(accuracy, once=True),
    "memory": Workload(memory, once=True),
    "idle": Workload(idle, once=True),
}
PROFILE_WORKLOADS = {
    profile: [name for name in WORKLOADS if name.startswith(f"{profile}-")]
    for profile in ("large", "hybrid", "experts", "gemma")
}
SMALL_WORKLOADS = [
    name
    for name in WORKLOADS
    if name not in PAGE_WORKLOADS and name.partition("-")[0] not in PROFILE_WORKLOADS
]
