import pytest

from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.paged import PagedEngine
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.protocol import Request
from intarsia_worker.engine.sequence import Slot


class SteppedByHand(PagedEngine):
    def __init__(self, model, **values):
        settings = load_settings(model=str(model), device="cpu", threads=1, **values)
        family = load_family(settings)
        super().__init__(family, load_tokenizer(family), settings, Metrics())

    async def submit(self, length, slots=(), n=1, is_live=True):
        prompt = Prompt([7] * length, list(slots), self._family.rotary(length, []))
        choices = dict.fromkeys(range(n), ())
        await self.add(Request(prompt, Sampling(), None, choices, is_live, lambda progress: None))

    def pause_after_a_step(self):
        self._obey_commands(0)
        return self._step()


@pytest.mark.parametrize("shares_cores", [True, False])
async def test_batch_work_pauses_only_for_a_tower_on_the_same_cores(tiny_model, shares_cores):
    engine = SteppedByHand(tiny_model)
    await engine.submit(5, is_live=False)
    await engine.submit(20, [Slot(1, 16, "image", shares_cores=shares_cores)])
    assert (engine.pause_after_a_step() > 0) == shares_cores


async def test_choices_past_a_requests_share_that_lack_blocks_keep_no_live_request_out(tiny_model):
    engine = SteppedByHand(tiny_model, kv_cache_mb=1, max_sequences=8)
    scheduler = engine._stepper.scheduler
    await engine.submit(3, n=8)
    engine._stepper.pool.allocate(engine._stepper.pool.num_free - 4)
    while scheduler.first_without_room is None:
        engine.pause_after_a_step()
    assert engine.has_capacity(is_live=True) and not engine.has_capacity(is_live=False)
