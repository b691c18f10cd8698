"""`ask` and `batch` stop an answer that goes round."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from intarsia_cli.summaries import run_batch
from testbed.stack import Stack
from testbed.tiny_models import tiny_checkpoint
from tests.cli.commands import SAMPLE, run
from tests.pipelines.catalogues.batch_inputs import options_for, records


@pytest.mark.slow
def test_a_loop_is_stopped_and_reported(tmp_path, capsys):
    # With no attention, each token follows from the one before, so a greedy answer must come round.
    model = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    weights = load_file(path := next(model.glob("*.safetensors")))
    deaf = {name: weight * (".o_proj." not in name) for name, weight in weights.items()}
    save_file(deaf, path, {"format": "pt"})
    with Stack(str(model)) as stack:
        asked = run("ask", "What?", INTARSIA_REDIS_URL=stack.settings.redis_url)
        assert run_batch(options_for(SAMPLE, out=tmp_path / "o.jsonl", detail="low"), stack.settings) == 0
    assert asked.returncode == 0 and "kept repeating itself" in asked.stderr
    assert [row["finish_reason"] for row in records(tmp_path / "o.jsonl")] == ["repetition"]
    assert "or in a loop (see finish_reason): 1" in capsys.readouterr().err
