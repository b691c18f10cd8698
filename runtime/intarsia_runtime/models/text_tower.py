"""A family's text tower as the encoders take it. Its one piece is a *pack*: several texts end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import IntArray
from intarsia_runtime.models.base import Family, TowerFamily
from intarsia_runtime.models.embedders import TextTowerFamily
from intarsia_runtime.models.tower_layers import TextSpec

# A pack takes no further text once it has so many tokens, or so many texts.
FULL_PACK_TOKENS, FULL_PACK_TEXTS = 2048, 128


@dataclass(frozen=True, eq=False)
class Text:
    ids: IntArray
    second_type_from: int  # where the tokens of type 1 begin, as a reranker's document has
    prompt_length: int = 0
    num_read: int = 0  # of its tokens, without padding
    is_truncated: bool = False


class TextTower(Family):
    """Its embedding has a row for each text of the pack: the pooled state."""

    name = "text_tower"
    tower_axes: ClassVar[dict[str, dict[int, str]]] = {
        "tokens": {0: "tokens"},  # each one's id, position and type
        "owners": {0: "tokens"},  # each one's text
        "shares": {0: "texts", 1: "tokens"},  # of each token in each pooled state
    }

    def __init__(self, family: TextTowerFamily) -> None:
        super().__init__(family.checkpoint)
        self.rules = family.rules
        self.spec: TextSpec = import_module(f"{__package__}.{family.name}.description").describe_text(family)

    @property
    def most_tokens(self) -> int:
        """In a pack."""
        return FULL_PACK_TOKENS + self.rules.max_tokens

    def pack(self, texts: Sequence[Text]) -> dict[str, NDArray[Any]]:
        lengths = [len(text.ids) for text in texts]
        tokens, shares = np.zeros((sum(lengths), 3), np.int32), np.zeros((len(texts), sum(lengths)), "f")
        start = 0
        for index, (text, length) in enumerate(zip(texts, lengths, strict=True)):
            own = tokens[start : start + length]
            own[:, 0], own[:, 1] = text.ids, np.arange(length) + self.spec.tokens.first_position
            own[text.second_type_from :, 2] = self.spec.tokens.num_types > 1
            shares[index, start : start + length] = self.rules.shares(length, text.prompt_length)
            start += length
        owners = np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
        return {"tokens": tokens, "owners": owners, "shares": shares}

    def sample_pack(self, count: int = 3) -> dict[str, NDArray[Any]]:
        """For exports and self-checks: `count` texts of arbitrary words."""
        lengths = (min(self.rules.max_tokens, 7 + 30 * index) for index in range(count))
        ids = (np.arange(1, n + 1, dtype=np.int32) * 7919 % self.spec.tokens.vocab_size for n in lengths)
        return self.pack([Text(each, len(each)) for each in ids])


Tower: TypeAlias = TowerFamily | TextTower


def towers_of(family: Family) -> list[Tower]:
    """The one for images first."""
    images: list[Tower] = [family] if isinstance(family, TowerFamily) else []
    return [*images, TextTower(family)] if isinstance(family, TextTowerFamily) else images
