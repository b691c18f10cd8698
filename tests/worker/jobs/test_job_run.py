"""A job that is taken over by a worker which gives its prompt another length."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

from intarsia.jobs.results import Result
from intarsia.settings import load_settings
from intarsia.v1.jobs_pb2 import Chat, Event, Job, Started, Tokens
from intarsia_gateway.http.submitting import Accepted
from intarsia_gateway.openai.chunks import ChunkEncoder
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.protocol import Progress
from intarsia_worker.jobs.held_embeddings import HeldEmbeddings
from intarsia_worker.jobs.run import JobRun
from intarsia_worker.jobs.schema_guard import SchemaGuard
from intarsia_worker.text.renderer import PromptRenderer
from testbed.tiny_models import tiny_checkpoint

STARTED = Event(format_version=1, started=Started(prompt_tokens=9, image_tokens=4))


async def take_over(*logged, **fields):
    """The whole log of a job, by default one of three tokens."""

    async def answer(request):
        request.on_progress(Progress(Tokens(token_ids=[5], text="done", finish_reason="stop"), 0))

    log, settings = list(logged), load_settings(model=str(tiny_checkpoint()))
    job = Job(format_version=1, model=settings.model, **fields or {"tokens": {"ids": [7, 8, 9]}})
    events = [event.SerializeToString() for event in logged]
    lease = Mock(job_id="job", payload=job.SerializeToString(), events=events, age_seconds=0)
    services = Mock(
        settings=settings,
        family=(family := load_family(settings)),
        tokenizer=load_tokenizer(family),
        engine=Mock(add=answer, limits=SimpleNamespace(backend="native", max_model_len=99)),
        renderer=PromptRenderer(family, load_tokenizer(family)),
        schemas=SchemaGuard(),
        embeddings=HeldEmbeddings(0),
        embedder=None,
        keeper=Mock(append=lambda _, event: log.append(event)),
    )
    await JobRun(lease, services, lambda: True).run()
    return log


async def test_a_job_with_no_tokens_goes_on_and_its_usage_counts_the_new_prompt():
    log = await take_over(STARTED)
    assert [event.WhichOneof("event") for event in log] == ["started", "tokens", "final"]
    result = Result.from_events("job", log)
    assert (result.text, result.usage.prompt_tokens, result.usage.image_tokens) == ("done", 3, 0)

    stream = ChunkEncoder(Accepted("job", "model", 0, False), 1, include_usage=True, after=0)
    *_, last = (stream.encode(number, event) for number, event in enumerate(log, 1))
    assert json.loads(last.partition(b"data: ")[2])["usage"]["prompt_tokens"] == 3


async def test_an_answer_is_not_continued_from_another_prompt():
    log = await take_over(STARTED, Event(format_version=1, tokens=Tokens(token_ids=[5], text="The")))
    assert "another length" in Result.from_events("job", log).error.message


async def test_a_job_with_a_schema_that_a_release_began_keeps_its_prompt():
    chat = Chat(messages=[{"role": "user", "parts": [{"text": "Hi"}]}])
    family = load_family(load_settings(model=str(tiny_checkpoint())))
    started = Started(prompt_tokens=len(PromptRenderer(family, load_tokenizer(family)).render(chat)[0]))
    begun = Event(format_version=1, started=started), Event(format_version=1, tokens=Tokens(token_ids=[5]))
    log = await take_over(*begun, chat=chat, sampling={"json_schema": '{"type": "string"}'})
    assert Result.from_events("job", log).status == "completed"
