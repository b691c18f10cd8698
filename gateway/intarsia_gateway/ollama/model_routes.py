"""What Ollama's API says about the server and its models."""

import hashlib
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

from intarsia.jobs.request_validation import Schema
from intarsia.transport.offers import Offer
from intarsia.v1.fleet_pb2 import TASK_EMBED, TASK_GENERATE
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.json_output import json_response

# The release of Ollama whose API this is. Apps compare it to decide which fields they may send.
API_VERSION = "0.12.11"
NEVER = timedelta(days=36500)

Json = dict[str, Any]


class _ShowRequest(Schema):
    model: str = Field(default="", max_length=1024, validation_alias=AliasChoices("model", "name"))


async def report_version(gateway: Gateway, request: Request) -> Response:
    return json_response({"version": API_VERSION})


async def list_models(gateway: Gateway, request: Request) -> Response:
    listing = await gateway.catalog.listing()
    return json_response({"models": [_entry(name, offer) | _about(offer) for name, offer in listing.items()]})


async def list_loaded_models(gateway: Gateway, request: Request) -> Response:
    await gateway.catalog.refresh()
    offers = gateway.catalog.offers.models.values()
    return json_response({"models": [_loaded_entry(offer) for offer in offers if offer.is_loaded]})


async def show_model(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        offer = await gateway.catalog.offer_for((await body.parse(_ShowRequest)).model, None)
    family = _family(offer)
    info = {
        "general.architecture": family,
        "general.basename": offer.name,
        "general.parameter_count": offer.facts.parameters,
        f"{family}.context_length": offer.facts.max_model_len,
        f"{family}.embedding_length": offer.facts.vector_width,
    }
    known = {name: value for name, value in info.items() if value}
    blank = dict.fromkeys(("license", "modelfile", "parameters", "template"), "")
    return json_response({**blank, **_about(offer), "model_info": known})


def _entry(name: str, offer: Offer) -> Json:
    tagged = name if ":" in name else f"{name}:latest"  # clients add this before they look a name up
    size = offer.facts.weight_bytes
    digest = hashlib.sha256(f"{offer.name} {size} {offer.facts.modified_at}".encode()).hexdigest()
    return {"name": tagged, "model": tagged, "size": size, "digest": digest}


def _loaded_entry(offer: Offer) -> Json:
    entry, idle_seconds = _entry(offer.name, offer), offer.facts.unload_seconds
    return {
        **entry,
        "details": _details(offer),
        "expires_at": datetime.now(UTC) + (timedelta(seconds=idle_seconds) if idle_seconds else NEVER),
        "size_vram": 0 if offer.facts.device.lower() in ("", "cpu") else entry["size"],
        "context_length": offer.facts.max_model_len,
    }


def _about(offer: Offer) -> Json:
    abilities = {
        "completion": offer.facts.task == TASK_GENERATE,
        "embedding": offer.facts.task == TASK_EMBED,
        "vision": offer.sees_images,
        "tools": offer.facts.calls_tools,
        "thinking": offer.facts.thinks,
    }
    return {
        "modified_at": datetime.fromtimestamp(offer.facts.modified_at, UTC),
        "details": _details(offer),
        "capabilities": [name for name, has in abilities.items() if has],
    }


def _details(offer: Offer) -> Json:
    count = offer.facts.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": _family(offer),
        "families": [_family(offer)],
        "parameter_size": size if count else "",
        "quantization_level": offer.facts.precision.upper(),
    }


def _family(offer: Offer) -> str:
    return offer.facts.family or "unknown"
