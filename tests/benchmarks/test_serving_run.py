"""The serving benchmark, run from its command line against scripted server processes."""

import json
import shlex
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from PIL import Image

from benchmarks.serving import __main__ as command
from benchmarks.serving import inputs, machine, workloads
from benchmarks.serving.process import ProcessTree
from benchmarks.serving.results import Results
from benchmarks.serving.targets import check_lead, measured_rows
from tests.media.samples import RED, colour_pdf
from tests.support.text_pdfs import text_pdf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
SCRIPT = Path(__file__).with_name("scripted_chat_server.py")


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(inputs, "PHOTO_SIZE", (64, 48))
    monkeypatch.setattr(machine, "GEMM_SIDE", 64)
    monkeypatch.setattr(machine, "READ_BYTES", 1 << 24)
    monkeypatch.setattr(machine, "SECONDS_PER_MEASURE", 0)
    monkeypatch.setattr(workloads, "IDLE_SETTLE_S", 0)
    monkeypatch.setattr(workloads, "IDLE_WINDOW_S", 0.01)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run the benchmark on servers named with their modes; return its status and results."""

    def run(servers, *flags):
        monkeypatch.setattr(command, "_render", lambda results, folder: None)
        tables = []
        for name, mode in servers.items():
            words = shlex.join([sys.executable, "-S", str(SCRIPT), "$PORT", str(tmp_path / name), mode])
            tables.append(
                f"[{name}]\ncommand = {json.dumps(words)}\nserial = {json.dumps(mode == 'serial')}\n"
            )
        config = tmp_path / "servers.toml"
        config.write_text("".join(tables))
        status = command.main(["--config", str(config), "--out", str(tmp_path), *map(str, flags)])
        return status, Results.load(tmp_path / "results.json")

    return run


def requests_in(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_every_workload_is_measured_and_no_server_is_left_behind(run, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    rows = [{"image": "a.png", "question": "Colour?", "accept": [word]} for word in ("blue", "red")]
    questions = tmp_path / "questions.jsonl"
    questions.write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")

    status, results = run({"one": ""}, "--rounds", 1, "--questions", questions)

    result, sent = results.servers["one"], requests_in(tmp_path / "one")
    assert status == 0
    assert set(workloads.SMALL_WORKLOADS) <= set(result.samples)
    assert len(result.samples["stall-image"]) == workloads.STALL_IMAGES
    assert result.notes == {}  # counting chunks would have noted short streams
    assert result.samples["accuracy"] == [1]
    assert result.prompt_tokens == 80
    catalogue = [request for request in sent if request["max_tokens"] == workloads.CATALOGUE_TOKENS]
    assert list(Counter(request["image"] for request in catalogue).values()) == [4] * 20
    assert all(("logit_bias" in request) == (request["question"] != "Colour?") for request in sent)
    assert not any(psutil.pid_exists(pid) for pid in {request["pid"] for request in sent})


def test_cold_images_are_new_and_repeats_are_ten_images_old_across_a_restart(run, tmp_path):
    run({"one": "", "two": ""}, "--workloads", "cold", "repeat", "restart", "--rounds", 1)

    first, second = ([r for r in requests_in(tmp_path / name) if r["image"]] for name in ("one", "two"))
    images = [request["image"] for request in first]
    assert images == [request["image"] for request in second]
    assert len({request["question"] for request in first}) == len(first)
    warm_up, new, repeats, started, restarts = images[0], images[1:12], images[12:16], images[16], images[17:]
    assert len({warm_up, *new, started}) == 13
    assert (repeats, restarts) == (new[:4], new[4:8])
    assert first[15]["pid"] != first[16]["pid"] == first[-1]["pid"]


def test_a_spent_budget_ends_the_rounds_and_cuts_only_a_serial_server_short(run):
    _, results = run({"batching": "", "slow": "serial"}, "--workloads", "decode-8", "--budget", 0)

    assert [len(server.samples["decode-8"]) for server in results.servers.values()] == [1, 1]
    assert results.servers["batching"].notes == {}
    assert results.servers["slow"].notes == {"decode-8": "rate over the first 1 of 8 requests"}


def test_servers_that_fail_are_reported_and_the_rest_are_measured(run):
    status, results = run(
        {"good": "", "mute": "no-usage", "broken": "error"},
        *("--servers", "mute", "broken", "good", "--workloads", "cold", "--rounds", 2),
        *("--launch", "dead=false", "--launch", "absent=./no-such-program"),
    )

    errors = {name: server.error for name, server in results.servers.items()}
    assert status == 1
    assert "no usage" in errors["mute"]
    assert "out of blocks" in errors["broken"]
    assert "exited with status 1" in errors["dead"]
    assert "cannot run ./no-such-program" in errors["absent"]
    assert len(results.servers["good"].samples["cold"]) == 8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--servers", "nobody"], "no server named nobody"),
        (["--launch", "a=$NOT_SET_ANYWHERE/serve"], "--set NOT_SET_ANYWHERE="),
        (["--launch", "a=serve 'open"], "No closing quotation"),
        (["--launch", "a=x", "--launch", "a=y"], "same name"),
        (["--workloads", "accuracy"], "needs --questions"),
        (["--render", "absent.json"], "cannot read results"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(flags, cause, tmp_path, capsys):
    assert command.main([*flags, "--out", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err


def test_pausing_and_stopping_reach_children_that_outlive_their_parent(tmp_path):
    tree = ProcessTree(["sh", "-c", "setsid sleep 600 & wait"], {}, tmp_path / "log")
    try:
        wait_until(lambda: len(tree.members()) == 2)
        tree.pause()
        wait_until(lambda: [member.status() for member in tree.members()] == [psutil.STATUS_STOPPED] * 2)
    finally:
        tree.stop()
    assert tree.members() == []


def test_pages_are_timed_alone_and_then_together_on_a_server_that_has_forgotten_them(run, tmp_path):
    (tmp_path / "born.pdf").write_bytes(text_pdf(["Some text"]))
    (tmp_path / "other.pdf").write_bytes(text_pdf(["More text"]))
    (tmp_path / "scan.pdf").write_bytes(colour_pdf([RED]))

    status, results = run({"one": ""}, "--pages", tmp_path)

    samples, sent = results.servers["one"].samples, [r for r in requests_in(tmp_path / "one") if r["image"]]
    assert (status, len(samples["page"]), len(samples["pages"]), len(sent)) == (0, 1, 1, 5)
    assert sent[0]["pid"] == sent[1]["pid"] != sent[2]["pid"] == sent[4]["pid"]
    assert not any("logit_bias" in request for request in sent)


def test_the_large_profile_sends_hot_requests_that_no_cache_has_seen(run, tmp_path):
    status, results = run({"one": ""}, "--profile", "large", "--rounds", 2)

    rows = {*workloads.PROFILE_WORKLOADS["large"], "large-prefix-new"}
    assert status == 0 and set(results.servers["one"].samples) == rows
    timed = [request for request in requests_in(tmp_path / "one") if request["question"] != "Hello."]
    assert all(request["temperature"] == 1 and "151645" in request["logit_bias"] for request in timed)
    *timed, _, _, new, seen = timed  # of large-prefix
    assert new["pid"] != seen["pid"] and new["question"] != seen["question"]
    assert new["question"].split()[:4000] == seen["question"].split()[:4000]
    assert len({(each["image"], each["question"][:100]) for each in (*timed, new)}) == len(timed) + 1 == 25
    lengths = Counter(len(request["question"].split()) for request in timed)
    assert lengths[4000] == lengths[8000] == 2


def test_the_hybrid_profile_asks_two_questions_about_each_photo(run, tmp_path):
    status, results = run({"one": "thinks"}, "--profile", "hybrid", "--servers", "one", "--rounds", 2)

    assert status == 0 and len(results.servers["one"].samples["hybrid-again"]) == 2
    asked = [(each["image"], each["question"]) for each in requests_in(tmp_path / "one") if each["image"]]
    assert len(set(asked)) == 4 and list(Counter(image for image, _ in asked).values()) == [2, 2]


def test_the_text_profile_sends_no_image_and_holds_every_row_against_any_peer(run, tmp_path):
    flags = "--profile", "gguf-text", "--rounds", 1, "--subject", "one"
    status, results = run({"one": "", "two": ""}, *flags)

    assert status == 0 and not any(request["image"] for request in requests_in(tmp_path / "one"))
    results.servers["one"].samples |= {"start": [3.0], "memory": [1.0], "idle": [0.0]}
    results.servers["two"].samples |= {"start": [2.0], "memory": [1.1], "idle": [0.0]}
    met = {row.name: check_lead(results, row).met for row in measured_rows(results)}
    assert (met["start"], met["memory"], met["idle"]) == (False, True, False) and None not in met.values()


@pytest.mark.slow
def test_the_large_model_loads_with_the_shape_that_it_was_given(tmp_path):
    from benchmarks.serving import large_model
    from intarsia.settings import Settings
    from intarsia_runtime.checkpoints.decoder_weights import weight_parts
    from intarsia_runtime.models import load_family
    from testbed.tiny_models import tiny_checkpoint

    large_model.write(
        tiny_checkpoint("qwen3_vl"), tmp_path / "m", {"hidden_size": 96, "num_hidden_layers": 4}
    )
    family = load_family(Settings(model=str(tmp_path / "m")))
    assert family.decoder.tied_head and len(family.decoder.layers) == 4
    assert {tensor.shape for name, _, tensor in weight_parts(family) if name == "3.mlp_norm"} == {(96,)}


@pytest.mark.slow
def test_the_large_model_gets_a_tokenizer_where_its_source_has_only_a_vocabulary(tmp_path):
    from tokenizers import Tokenizer

    from benchmarks.serving import large_model
    from testbed.tiny_models import tiny_checkpoint

    source = shutil.copytree(tiny_checkpoint("qwen3_vl"), tmp_path / "source")
    original = Tokenizer.from_file(str(source / "tokenizer.json"))
    original.model.save(str(source))
    added = {i: token.__getstate__() for i, token in original.get_added_tokens_decoder().items()}
    (source / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    (source / "tokenizer.json").unlink()
    large_model.write(source, tmp_path / "m", {"hidden_size": 96})
    assert Tokenizer.from_file(str(tmp_path / "m/tokenizer.json")).get_vocab() == original.get_vocab()
