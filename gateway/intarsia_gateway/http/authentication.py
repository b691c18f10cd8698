"""Who may call the API: holders of a key, and pages of the allowed origins."""

import hashlib
import hmac

from starlette.requests import Request

from intarsia.settings import Settings
from intarsia.wire.statuses import HttpError


class Callers:
    def __init__(self, settings: Settings) -> None:
        self.origins = [origin.rstrip("/") for origin in settings.cors_origin]
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in settings.api_key]

    def check(self, request: Request) -> None:
        headers = request.headers
        if self._key_digests:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # Digests have one length, and every key is compared, so timing reveals nothing about a key.
            digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
            matches = [hmac.compare_digest(digest, known) for known in self._key_digests]
            if scheme.lower() != "bearer" or not any(matches):
                message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                raise HttpError(401, "invalid_api_key", message)
        # A browser lets any page post a form to this port without asking, whatever CORS says.
        is_foreign = request.method == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_foreign and not {"*", headers.get("origin")}.intersection(self.origins):
            raise HttpError(403, "origin_not_allowed", "pages of this origin may not call (--cors-origin)")
