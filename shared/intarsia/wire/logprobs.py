"""Tokens' log probabilities, in the shape that every dialect shares."""

from collections.abc import Iterable
from typing import Any

from intarsia.v1.jobs_pb2 import Logprob, Logprobs

# What OpenAI reports for a token that cannot occur. JSON has no infinity.
LEAST_LOGPROB = -9999.0


def logprob_entries(tokens: Iterable[Logprobs]) -> list[dict[str, Any]]:
    return [{**_token_json(t.chosen), "top_logprobs": [*map(_token_json, t.top)]} for t in tokens]


def _token_json(token: Logprob) -> dict[str, Any]:
    return {
        "token": token.token_bytes.decode(errors="replace"),
        "logprob": max(LEAST_LOGPROB, token.logprob),
        "bytes": list(token.token_bytes),
    }
