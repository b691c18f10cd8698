"""A worker uses only encoders that have its weights."""

import pytest

from intarsia.transport.offers import Offers
from testbed.image_origin import png
from testbed.job_logs import answers
from testbed.redis_server import wait_until
from testbed.stack import Stack
from testbed.tiny_models import tiny_checkpoint

pytestmark = pytest.mark.slow

PATIENCE = 180


def ask(client, name, **options):
    return client.submit("What is this?", images=[png(name, (64, 64))], max_tokens=8, **options)


def add_worker(stack, encoder, is_direct):
    return stack.add("worker", **{"vision_target": encoder.address} if is_direct else {})


@pytest.mark.parametrize("is_direct", [False, True], ids=["announced", "named"])
def test_an_encoder_with_another_revision_of_the_model_is_not_used(tmp_path, is_direct):
    model = tmp_path / "model"
    model.symlink_to(tiny_checkpoint(seed=1))
    with Stack(model, workers=0, encoders=0, threads=1, kv_cache_mb=32) as stack, stack.client() as client:
        other = stack.add("vision", encoder="torch")  # which has nothing to build
        model.unlink()
        model.symlink_to(tiny_checkpoint())
        worker = add_worker(stack, other, is_direct)
        assert Offers.of(stack.members()).models[stack.model].lacks_encoder
        job = ask(client, "a")
        wait_until(lambda: "other weights" in worker.log(), PATIENCE)
        assert stack.metric("intarsia_tiles_encoded_total") == 0
        if not is_direct:
            stack.add("vision")
            assert answers(client.wait(job, PATIENCE)) == answers(client.wait(ask(client, "a"), PATIENCE))
