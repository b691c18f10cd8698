"""URLs: the form that goes on the wire, and the form that may go in a log."""

import base64
import re
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from intarsia.errors import ImageError
from intarsia.jobs.data_url import is_data_url
from intarsia_media.fetching.addresses import literal_address

_DEFAULT_PORTS = {"http": 80, "https": 443}
# A signature covers the exact spelling, so only what cannot be sent is escaped.
_SENT_AS_IS = "%!$&'()*+,/:;=?@[]^|~"
_HOST_NAME = re.compile(r"[a-z0-9_.-]{1,254}")
_MAX_SHOWN = 200


@dataclass(frozen=True)
class Target:
    """An http(s) URL, ready to request."""

    scheme: str
    host: str  # ASCII; an address is in its usual spelling
    port: int
    path: str  # escaped, with the query
    authorization: str | None

    @property
    def origin(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port == _DEFAULT_PORTS[self.scheme] else f":{self.port}"
        return f"{self.scheme}://{host}{port}"

    @property
    def url(self) -> str:
        return self.origin + self.path

    def redirected(self, location: str) -> "Target":
        """Credentials follow a redirect only within their origin."""
        try:
            target = parse_target(urljoin(self.url, location))
        except ValueError:
            raise ImageError("the origin redirects to a malformed URL") from None
        except ImageError as error:
            raise ImageError(f"after a redirect, {error.message}") from None
        if target.origin == self.origin and target.authorization is None:
            return replace(target, authorization=self.authorization)
        return target


def parse_target(url: str) -> Target:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme not in _DEFAULT_PORTS:
            raise ImageError("the URL must start with http://, https:// or data:")
        host = _ascii_host(parts.hostname or "")
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        authorization = None
        if parts.username or parts.password:
            secret = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            authorization = "Basic " + base64.b64encode(secret).decode()
        port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
        path = quote(re.sub("%(?![0-9a-fA-F]{2})", "%25", path), _SENT_AS_IS, errors="surrogateescape")
    except ValueError:
        raise ImageError("the URL is malformed: check its host and port") from None
    return Target(parts.scheme, host, port, path, authorization)


def redact(url: str) -> str:
    """`url` with no credentials, query or inline data: one short line, safe for logs and errors."""
    if is_data_url(url):
        return "a data URL"
    if re.fullmatch("upload:[0-9a-f]{64}", url):
        return url
    try:
        target = parse_target(url)
    except ImageError:
        return "an invalid URL"
    shown = target.origin + re.split("[?;]", target.path, maxsplit=1)[0]
    return shown if len(shown) <= _MAX_SHOWN else shown[:_MAX_SHOWN] + "..."


def _ascii_host(host: str) -> str:
    if not host.isascii():
        from yarl import URL  # knows IDNA 2008, which Python's codec does not

        host = URL.build(host=host).raw_host or ""
    if address := literal_address(host):
        host = str(address)
        if "%" not in host:  # a zone names one of the server's own interfaces
            return host
    if not _HOST_NAME.fullmatch(host):
        raise ValueError("bad host")
    host.encode("idna")  # raises for an empty or overlong label
    return host
