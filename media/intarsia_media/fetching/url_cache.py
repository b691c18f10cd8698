"""What each URL gave last time, so that a repeat costs no download. It holds hashes, never files."""

import hashlib
import re
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime

from intarsia_media.fetching.urls import Target

_SENDABLE = re.compile(r"[ -~]{1,256}")


@dataclass(frozen=True, slots=True)
class Known:
    content_hash: str
    conditions: Mapping[str, str]  # request headers that ask whether it has changed
    lifetime: float
    fresh_until: float  # on the monotonic clock

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.fresh_until


class UrlCache:
    """Least recently used, and exact: URLs that differ in case, query or credentials share nothing."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[bytes, Known] = OrderedDict()

    def get(self, target: Target) -> Known | None:
        key = _key(target)
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def remember(
        self, target: Target, content_hash: str, headers: Mapping[str, str], confirmed: Known | None = None
    ) -> None:
        """`headers` have lower-case names. A 304 passes the entry it `confirmed`, which fills its gaps."""
        key = _key(target)
        self._entries.pop(key, None)
        if "no-store" in headers.get("cache-control", "").lower() or "*" in headers.get("vary", ""):
            return
        conditions, lifetime = _conditions(headers), _lifetime(headers)
        if confirmed:
            conditions = {**confirmed.conditions}
        if lifetime is None:
            lifetime = confirmed.lifetime if confirmed else 0
        if conditions or lifetime > 0:
            fresh_until = time.monotonic() + lifetime - _seconds(headers.get("age", ""))
            self._entries[key] = Known(content_hash, conditions, lifetime, fresh_until)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)


def retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "")
    return _seconds(value) or max(0, _timestamp(value) - time.time())


def _key(target: Target) -> bytes:
    return hashlib.sha256(f"{target.authorization} {target.url}".encode()).digest()


def _conditions(headers: Mapping[str, str]) -> dict[str, str]:
    if _SENDABLE.fullmatch(etag := headers.get("etag", "")):
        return {"If-None-Match": etag}
    modified = headers.get("last-modified", "")
    # Dates have whole seconds, so a file served in the second it was written can still change unseen.
    if _SENDABLE.fullmatch(modified) and 0 < _timestamp(modified) <= _origin_time(headers) - 1:
        return {"If-Modified-Since": modified}
    return {}


def _lifetime(headers: Mapping[str, str]) -> float | None:
    """Seconds of freshness that the origin grants. None is guessed where it states none."""
    control = headers.get("cache-control", "").lower()
    if "no-cache" in control:
        return 0
    for directive in ("s-maxage", "max-age"):
        if found := re.search(rf'(?:^|[\s,]){directive}="?([^\s,"]*)', control):
            return _seconds(found[1])
    if "expires" in headers:
        return _timestamp(headers["expires"]) - _origin_time(headers)
    return None


def _origin_time(headers: Mapping[str, str]) -> float:
    return _timestamp(headers.get("date", "")) or time.time()


def _seconds(text: str) -> int:
    return int(text) if re.fullmatch("[0-9]{1,12}", text) else 0


def _timestamp(date: str) -> float:
    try:
        parsed = parsedate_to_datetime(date)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return 0
