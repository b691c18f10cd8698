"""Fields that have no effect are named in the reply, whoever ignored them."""

import random
from urllib.parse import unquote

import pytest

from intarsia.wire.ignored_fields import HEADER, MAX_HEADER_BYTES, header_value
from tests.gateway.calls import CHAT, CITY_TOOL, answer, chat, http_client, user, wait_for_job

# The gateway knows nothing of the first, and only the worker knows that the template lacks the second.
EXTRA = {"num_ctx": 4096, "chat_template_kwargs": {"colour": "red"}}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_names_what_the_gateway_and_the_worker_ignored(http, streamed):
    response = http.post(CHAT, json=chat(stream=streamed, **EXTRA))
    assert (response.status_code, response.headers[HEADER]) == (200, "num_ctx, chat_template_kwargs.colour")
    assert HEADER not in http.post(CHAT, json=chat(stream=streamed, user="someone")).headers


def test_ignore_eos_is_named_where_a_grammar_overrules_it(http):
    assert HEADER not in http.post(CHAT, json=chat(ignore_eos=True)).headers
    for held in ({"guided_json": {"type": "integer"}}, {"tools": [CITY_TOOL], "tool_choice": "required"}):
        assert http.post(CHAT, json=chat(ignore_eos=True, **held)).headers[HEADER] == "ignore_eos"


def test_a_job_names_the_gateways_when_submitted_and_the_workers_when_read(http):
    response = http.post("/v1/jobs", json=chat(**EXTRA))
    assert response.status_code == 202 and response.headers[HEADER].startswith("num_ctx")
    job = wait_for_job(http, response.json()["id"], "completed")
    assert job["choices"][0]["message"]["content"] == answer(http, chat())
    assert http.get(f"/v1/jobs/{job['id']}").headers[HEADER] == "chat_template_kwargs.colour"


def test_earlier_reasoning_changes_nothing_where_the_template_has_no_use_for_it(http):
    """Field case 35."""

    def reply(**fields):
        return answer(
            http, chat(messages=[user("a"), {"role": "assistant", "content": "b", **fields}, user("c")])
        )

    assert reply(reasoning_content="Hm.") == reply(reasoning="Hm.") == reply()


def test_no_name_breaks_the_header(http):
    names = ["a\r\nset-cookie: b", "é😀", "\0", "a, b"]
    response = http.post(CHAT, json=chat(**dict.fromkeys(names, 1)))
    assert response.status_code == 200 and "set-cookie" not in response.headers
    assert [*map(unquote, response.headers[HEADER].split(", "))] == names


def test_the_header_has_a_limit_and_names_a_recurring_field_once():
    assert header_value(f"messages[{index}].id" for index in range(5000)) == "messages[0].id"
    for seed in range(50):
        seeded = random.Random(seed)
        value = header_value("".join(seeded.choices("ab😀\n", k=seeded.randint(1, 900))) for _ in range(500))
        assert len(value) <= MAX_HEADER_BYTES and value.endswith(", ...") and value.isprintable()


def test_another_sites_page_may_read_the_header_and_a_refusal_has_it_too(lone_gateway):
    origin = "https://app.example"
    with http_client(lone_gateway(cors_origin=origin).gateways[0]) as http:
        response = http.post(CHAT, json=chat(num_ctx=1), headers={"origin": origin})
    assert (response.status_code, response.headers[HEADER]) == (503, "num_ctx")
    assert HEADER in response.headers["access-control-expose-headers"]
