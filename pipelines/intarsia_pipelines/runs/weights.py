"""Tells one model from another of the same name."""

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.transport.offers import Offers
from intarsia_pipelines.runs.blocking import wait_for
from intarsia_pipelines.runs.fleets import names_fleet, open_fleet


async def fleet_offers(settings: Settings) -> Offers:
    async with open_fleet(settings) as fleet:
        return await fleet.offers()


def fingerprint_of(settings: Settings) -> str:
    """Of the model that would answer now. Empty if there is none; asking it then says why."""
    if names_fleet(settings):
        offer = wait_for(fleet_offers(settings)).models.get(settings.model)
        return offer.facts.fingerprint if offer else ""
    from intarsia_runtime.models import load_family, model_fingerprint

    try:
        return model_fingerprint(load_family(settings))
    except ConfigError:
        return ""
