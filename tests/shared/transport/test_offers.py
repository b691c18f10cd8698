import pytest

from intarsia.transport.fleet import Member
from intarsia.transport.offers import Offers
from intarsia.v1.fleet_pb2 import TASK_EMBED, ModelFacts

FLEET = [
    Member("1", "supervisor", "org/Big", facts=ModelFacts(max_model_len=100, starts_encoder=True)),
    Member("2", "supervisor", "/models/small/", facts=ModelFacts(max_model_len=100, text_only=True)),
    Member("3", "worker", "/models/small/", facts=ModelFacts(max_model_len=112, text_only=True)),
    Member("4", "worker", "one/twin"),
    Member("5", "worker", "two/twin"),
    Member("6", "encoder", "two/twin"),
    Member("7", "encoder", "no/worker"),
    Member("8", "gateway", "", {"aliases": {"gpt-4o": "big", "old": "gone"}, "default_model": "gpt-4o"}),
]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("org/Big", "org/Big"),
        ("big:latest", "org/Big"),
        ("gpt-4o", "org/Big"),
        ("gpt-4o:latest", "org/Big"),
        ("small", "/models/small/"),
        ("old", "gone"),
        ("twin", None),
        ("other/Big", None),
        ("", None),
    ],
)
def test_what_a_name_means(name, model):
    assert Offers.of(FLEET).named(name) == model


def test_the_fallback_is_the_default_or_the_only_model():
    assert [Offers.of(fleet).fallback for fleet in (FLEET, FLEET[:-1], FLEET[3:4])] == [
        "org/Big",
        None,
        "one/twin",
    ]


def test_a_workers_facts_go_before_its_supervisors_estimates():
    found = {
        name: (offer.is_loaded, offer.lacks_encoder, offer.facts.max_model_len)
        for name, offer in Offers.of(FLEET).models.items()
    }
    assert found == {
        "/models/small/": (True, False, 112),
        "one/twin": (True, True, 0),
        "org/Big": (False, False, 100),
        "two/twin": (True, False, 0),
    }


def test_a_model_with_no_decoder_is_offered_by_its_vision_service():
    encoder = Member("9", "encoder", "an/embedder", facts=ModelFacts(task=TASK_EMBED))
    offer = Offers.of([*FLEET, encoder]).models["an/embedder"]
    assert (offer.facts.task, offer.is_loaded, offer.has_encoder, offer.num_workers) == (
        TASK_EMBED,
        True,
        True,
        0,
    )
