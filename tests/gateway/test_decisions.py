"""/v1/decisions and /v1/systemone, through their clients."""

import base64
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest

from intarsia.jobs.decisions import Question, confidence
from tests.gateway.calls import file_of, openai_client, picture
from tests.reliability.rig import Rig

PHOTO = file_of(picture(7))
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64," + base64.b64encode(PHOTO).decode()}
STATE = [{"role": "user", "content": [IMAGE, {"type": "input_json", "data": {"from": "Zoë"}}]}]
RED = {"type": "predicate", "name": "red", "instructions": "Is it red?"}


def choice_of(*values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": value} for value in values]}


def test_both_dialects_give_the_same_probabilities(client, ollama_client):
    score = {"type": "score", "instructions": "How big?", "levels": [{"label": "low"}, {"label": "top"}]}
    decision = client.decisions.create(
        model="m", input=STATE, questions=[RED, choice_of("cat", "dog"), score]
    )
    red, kind, size = decision.answers
    assert (red.name, kind.name, [each.value for each in kind.probabilities]) == ("red", None, ["cat", "dog"])
    assert kind.choice == max(kind.probabilities, key=lambda each: each.probability).value
    assert size.score == pytest.approx(size.probabilities[1].probability)
    assert decision.usage.input_tokens_details.cached_tokens > 0
    questions = {
        "red": {"type": "noul", "instructions": "Is it red?"},
        "kind": {"type": "choice", "instructions": "Which?", "criteria": {"cat": None, "dog": None}},
        "size": {"type": "score", "instructions": "How big?", "criteria": ["low", "top"]},
    }
    same = ollama_client.systemone("m", {"from": "Zoë"}, questions, images=[PHOTO]).answers
    assert (same["red"].noul, same["size"].score) == pytest.approx((red.probability, size.score), rel=0.01)
    expected = {each.value: each.probability for each in kind.probabilities}
    assert same["kind"].probabilities == pytest.approx(expected, rel=0.01)
    assert same["size"].legend == {"0": "low", "1": "top"}


def test_more_options_than_a_job_has_choices_after_a_tools_result(client):
    values = [True, "true", *map(str, range(128))]
    items = [
        {"role": "developer", "content": "Judge."},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "7"},
    ]
    many, red = client.decisions.create(model="m", input=items, questions=[choice_of(*values), RED]).answers
    assert [each.value for each in many.probabilities] == values and red.name == "red"
    assert sum(each.probability for each in many.probabilities) == pytest.approx(1)


@pytest.mark.parametrize("values", [["a", "A"], [True, "yes"], ["", "a"], ["x" * 2000, "y"]])
def test_options_that_read_alike_or_cannot_be_said_go_by_number(values):
    assert Question.one_of([], [(value, "") for value in values]).options == ["1", "2"]


def test_confidence_runs_from_even_to_certain():
    assert (confidence([0.25] * 4), confidence([0, 1])) == pytest.approx((0, 1))


@pytest.mark.parametrize(
    ("given", "questions", "cause"),
    [
        ("x", [], "`questions`"),
        ("x", [RED] * 401, "at most 400"),
        ("x", [choice_of("a")], "at least 2"),
        ("x", [choice_of("a", "a")], "same value"),
        ([{"role": "user", "content": [IMAGE | {"image_url": "data:;base64,AAAA"}]}], [RED, RED], "image 1"),
    ],
)
def test_bad_requests_name_their_cause(client, given, questions, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.decisions.create(model="m", input=given, questions=questions)


def test_ollama_gets_its_own_kind_of_error(ollama_client):
    with pytest.raises(ollama.ResponseError, match=r"^`questions.q.score.criteria`"):
        ollama_client.systemone("m", "x", {"q": {"type": "score", "instructions": "?", "criteria": ["one"]}})


@pytest.mark.slow
def test_a_killed_worker_changes_no_probability():
    asked = {"model": "m", "input": "x", "questions": [choice_of(*(f"{n} ab" * 30 for n in range(10)))] * 20}
    with (
        Rig(encoders=0, gateways=1, max_step_tokens=512) as stack,
        openai_client(stack.gateways[0]) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        (worker,) = stack.workers
        worker.set_fault(action="freeze", tokens=20)
        reply = thread.submit(client.decisions.create, **asked)
        worker.wait_for_strikes()
        stack.wait_for_metric("intarsia_generated_tokens_total", 1)
        worker.kill()
        worker.lift_fault()
        worker.restart()
        answers = reply.result(120).answers
        assert stack.wait_for_metric("intarsia_resumptions_total", 1)
    assert all(answer.confidence == pytest.approx(answers[0].confidence, abs=1e-3) for answer in answers)
