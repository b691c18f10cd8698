"""Arguments as Gemma 4 writes them: JSON with bare keys and no spaces, and a token on each side of a string.

Nothing in a string is escaped, since that token is no text.
"""

import re
from typing import Any

from intarsia.schemas.lark import Rules, literal
from intarsia.schemas.nodes import Node
from intarsia.schemas.splitting import fixed_values, plain_branches
from intarsia.schemas.strings import is_string, text_rules

QUOTE = '<|"|>'

_KEY = r"[^:,{}\[\]<>\s][^:{}<>\n]*"
_KINDS = [{"type": kind} for kind in ("object", "array", "string", "number", "boolean", "null")]
_ANY_TEXT = "/(?s:.*)/"


class BareKeyRules(Rules):
    """They use a rule called `quote`, which the whole grammar defines."""

    gap = '","'

    def arguments(self) -> str:
        """From after the opening brace."""
        branches = plain_branches(self.root, self.root)
        if not branches or not all(map(self.is_plain_object, branches)):
            raise ValueError("this model's format cannot follow the top of the schema")
        return self.add(" | ".join(f'{self._members(branch)} "}}"' for branch in branches))

    def _is_plain(self, node: Any) -> bool:
        return False

    def _branch(self, node: Node) -> str:
        if not node:
            return " | ".join(map(self.branch, _KINDS))
        if (values := fixed_values(node)) is not None:
            return " | ".join(map(self._fixed, values))
        if is_string(node):
            return f"quote {self.add(' & '.join(text_rules(node)) or _ANY_TEXT, is_terminal=True)} quote"
        if node.get("type") in ("number", "integer", "boolean", "null"):
            return super()._branch(node)
        if self.is_plain_array(node) or self.is_plain_object(node):
            return super()._branch(node)
        raise ValueError(f"this model's format cannot follow `{min(node.keys() - {'type'})}`")

    def _key(self, key: str) -> str:
        if not re.fullmatch(_KEY, key):
            raise ValueError(f"this model's format cannot write the key {key[:40]!r}")
        return literal(f"{key}:")

    def _member(self, key: str, value: str) -> str:
        return f"{key} {value}"

    @property
    def _any_key(self) -> str:
        return f"/{_KEY}:/"

    def _fixed(self, value: Any) -> str:
        if isinstance(value, str):
            return f"quote {literal(value)} quote" if value else "quote quote"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._fixed, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._fixed(item)}" for key, item in value.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return super()._branch({"const": value})
