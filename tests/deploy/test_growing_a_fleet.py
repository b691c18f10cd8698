import pytest

from intarsia.telemetry.metrics import COUNTERS, GAUGES, HISTOGRAMS
from testbed.stack import Stack
from tests.conftest import ROOT
from tests.gateway.calls import file_of, picture


@pytest.mark.slow
def test_a_running_worker_finds_a_new_encoder_and_uses_both():
    with Stack() as stack, stack.client() as client:
        seeds = iter(range(200, 5000))

        def encoder_of_a_new_image():
            job_id = client.submit("Describe.", [file_of(picture(next(seeds)))], max_tokens=1)
            return client.wait(job_id).timeline.encoder

        assert encoder_of_a_new_image() == "native"
        stack.add("vision", encoder="torch")  # the timeline then tells the two apart
        for wanted in ("torch", "native"):
            assert wanted in (encoder_of_a_new_image() for _ in range(2000))
        stack.encoders[0].terminate()
        assert stack.encoders[0].wait() == 0
        assert encoder_of_a_new_image() == "torch"


def test_the_manual_names_every_metric():
    page = (ROOT / "docs" / "observability.md").read_text()
    names = [*(f"{name}_total" for name in COUNTERS), *HISTOGRAMS, *GAUGES, "processes", "queue_depth"]
    assert [name for name in names if f"`{name}`" not in page] == []
