"""OpenAI's Models API."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from intarsia.transport.offers import Offer
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.json_output import json_response


async def list_models(gateway: Gateway, request: Request) -> Response:
    listing = await gateway.catalog.listing()
    return json_response({"object": "list", "data": [_model_json(*entry) for entry in listing.items()]})


async def get_model(gateway: Gateway, request: Request) -> Response:
    name = request.path_params["name"]
    offer = await gateway.catalog.offer_for(name, None)
    return json_response(_model_json(name if name in gateway.settings.aliases else offer.name, offer))


def _model_json(name: str, offer: Offer) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "intarsia",
        "root": offer.name,
        "max_model_len": offer.facts.max_model_len or None,
    }
