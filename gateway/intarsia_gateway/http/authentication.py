"""Who may call: pages of the admitted origins, by one of the server's own names, with a key if it has any."""

import hashlib
import hmac
import ipaddress
import re
import socket
from fnmatch import fnmatchcase

from starlette.requests import Request

from intarsia.settings import Settings
from intarsia.wire.statuses import HttpError

# Pages served by this machine, and desktop apps. Never `null`, which any site's sandboxed frame sends.
_LOCAL_ORIGIN = re.compile(
    r"https?://(([\w-]+\.)*localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?"
    r"|(app|file|tauri|vscode-webview|vscode-file)://.*"
)
_PRIVATE_NAMES = ("", "localhost", "*.localhost", "*.local", "*.internal")  # which nobody can register
_PORT = re.compile(r":\d*$")


class Callers:
    def __init__(self, settings: Settings) -> None:
        self._origins = [origin.rstrip("/").lower() for origin in settings.cors_origin]
        self._names = [*_PRIVATE_NAMES, *map(_name_of, (socket.gethostname(), settings.host))]
        self._names += map(_name_of, settings.server_name)
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in settings.api_key]

    def check_page(self, request: Request) -> None:
        """Keeps web pages out, which a browser lets send requests to any port of its machine."""
        headers = request.headers
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        # A site can point its own name at this machine, and its pages then count as this server's.
        if not self._key_digests and not self._is_own(name := _name_of(host)):
            message = f"with no --api-key, this server does not answer to {name[:200]!r} (--server-name)"
            raise HttpError(403, "host_not_allowed", message)
        # Behind a proxy that rewrites Host, only the browser knows that the page is this server's.
        is_own_page = origin.endswith(f"://{host}") or headers.get("sec-fetch-site") == "same-origin"
        if origin and not (is_own_page or _LOCAL_ORIGIN.fullmatch(origin) or _listed(origin, self._origins)):
            message = f"pages of {origin[:200]!r} may not call this server (--cors-origin)"
            raise HttpError(403, "origin_not_allowed", message)

    def check_key(self, request: Request) -> None:
        if self._key_digests:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            keys = key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
            # Digests have one length, and every key is compared, so timing reveals nothing about a key.
            digests = [hashlib.sha256(key.strip().encode("latin-1")).digest() for key in keys if key]
            matches = [hmac.compare_digest(given, known) for given in digests for known in self._key_digests]
            if not any(matches):
                message = "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key`"
                raise HttpError(401, "invalid_api_key", message)

    def _is_own(self, name: str) -> bool:
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return _listed(name, self._names)
        return True  # an address cannot be pointed anywhere


def _name_of(host: str) -> str:
    return _PORT.sub("", host).lower().removesuffix(".")


def _listed(text: str, patterns: list[str]) -> bool:
    return text in patterns or any("*" in pattern and fnmatchcase(text, pattern) for pattern in patterns)
