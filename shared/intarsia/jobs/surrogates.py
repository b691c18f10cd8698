"""Half of a surrogate pair, as JavaScript leaves when it cuts text inside an emoji, is read as U+FFFD."""

import re
from collections.abc import Mapping
from typing import Any

# An escaped backslash and a whole pair are matched too, so that no part of them is taken for a half.
_ESCAPES = re.compile(
    r"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)


def mended_json(text: str) -> str:
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPES.sub(lambda match: match[1] or "\\ufffd", text)


def mended(value: Any) -> Any:
    """Every string of a value that JSON could hold, keys too."""
    if isinstance(value, str):
        return (
            value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if isinstance(value, Mapping):
        return {mended(key): mended(item) for key, item in value.items()}
    return [*map(mended, value)] if isinstance(value, list | tuple) else value
