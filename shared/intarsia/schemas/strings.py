"""A string's rules as regular expressions for its bare text, which stands in no quotes."""

from llguidance import regex_to_lark

from intarsia.schemas.nodes import Node
from intarsia.schemas.patterns import for_whole_text

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(\d{{4}}-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([zZ]|[+-]{_CLOCK})"
_SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[a-zA-Z\d!#$%&'*+/=?^_`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = r"[\da-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN})",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:([a-zA-Z\d._~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}


def is_string(branch: Node) -> bool:
    """Whether `text_rules` covers this one of `plain_branches`."""
    parts = branch.get("allOf", ())
    if branch.keys() - {"type", "minLength", "maxLength", "pattern", "format", "allOf"}:
        return False
    return branch.get("type") == "string" and all(is_string(part | {"type": "string"}) for part in parts)


def text_rules(branch: Node) -> list[str]:
    """In llguidance's Lark syntax. The text must match all of them."""
    patterns = []
    if branch.get("minLength") or "maxLength" in branch:
        most = int(branch["maxLength"]) if "maxLength" in branch else ""
        patterns.append(f"(?s:.){{{int(branch.get('minLength', 0))},{most}}}")
    if "pattern" in branch:
        patterns.append(for_whole_text(branch["pattern"]))
    if branch.get("format") in FORMATS:
        patterns.append(FORMATS[branch["format"]])
    inner = (rule for part in branch.get("allOf", ()) for rule in text_rules(part))
    return [*(f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns), *inner]
