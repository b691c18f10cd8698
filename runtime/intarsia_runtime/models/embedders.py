"""What the services know about embedders and rerankers: how they read a text, and what follows pooling."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray
from intarsia.v1.fleet_pb2 import TASK_EMBED, ModelFacts, Task
from intarsia_runtime.models.base import DecoderFamily, Family, TowerFamily

# As Sentence-Transformers names them.
Pooling: TypeAlias = Literal["cls", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class TextRules:
    max_tokens: int  # with the prompt and the tokenizer's own tokens
    pooling: Pooling
    prompts: Mapping[int, str] = field(default_factory=dict)  # by `Purpose`
    pools_prompt: bool = True
    lowers: bool = False
    pads: bool = False  # every text is filled up to `max_tokens`, and the model reads the padding too

    def shares(self, length: int, prompt_length: int = 0) -> FloatArray:
        """What each token's state counts for in the pooled one."""
        shares = np.zeros(length, np.float32)
        first = 0 if self.pools_prompt else min(prompt_length, length - 1)
        match self.pooling:
            case "cls":
                shares[first] = 1
            case "lasttoken":
                shares[-1] = 1
            case "weightedmean":
                shares[first:] = np.arange(first, length) + 1
            case "mean" | "mean_sqrt_len_tokens":
                shares[first:] = 1
        shares /= np.sqrt(shares.sum()) if self.pooling == "mean_sqrt_len_tokens" else shares.sum()
        return shares


@dataclass(frozen=True)
class Dense:
    """A layer after pooling. It sees one row for each text, so every back end leaves it to NumPy, in fp32."""

    weights: FloatArray  # [outputs, inputs]
    bias: FloatArray | None = None
    has_tanh: bool = False

    def __call__(self, row: FloatArray) -> FloatArray:
        result: FloatArray = np.einsum("oi,i->o", self.weights, row)  # BLAS would wake a pool of threads
        if self.bias is not None:
            result += self.bias
        return np.tanh(result) if self.has_tanh else result


class EmbedderFamily(Family):
    """A model that gives a vector for a text, or a score for two, and writes nothing."""

    task: Task.ValueType = TASK_EMBED
    rules: TextRules
    vector_width: int  # 1 for a reranker

    @abstractmethod
    def read_head(self) -> list[Dense]: ...

    @cached_property
    def head(self) -> list[Dense]:
        return self.read_head()

    def finish(self, pooled: FloatArray) -> FloatArray:
        """One text's pooled state, through the head."""
        for layer in self.head:
            pooled = layer(pooled)
        return pooled

    @cached_property
    def fingerprint(self) -> str:
        """Of all that a vector depends on, beyond rounding."""
        digest = hashlib.sha256(f"{self.checkpoint.fingerprint} {self.rules}".encode())
        for layer in self.head:
            digest.update(layer.weights.tobytes())
        return digest.hexdigest()

    def facts(self) -> ModelFacts:
        statuses = [path.stat() for path in self.checkpoint.weight_files]
        return ModelFacts(
            task=self.task,
            family=self.name,
            text_only=not self.sees_images,
            fingerprint=self.fingerprint,
            parameters=self.checkpoint.count_parameters(),
            weight_bytes=sum(status.st_size for status in statuses),
            modified_at=int(max(status.st_mtime for status in statuses)),
            vector_width=self.vector_width if self.task == TASK_EMBED else 0,
            pools_decoder=isinstance(self, DecoderFamily),
            max_positions=self.rules.max_tokens,
            max_model_len=self.rules.max_tokens,
        )


class TextTowerFamily(EmbedderFamily):
    """The part that the vision service runs on texts. Its `description.py` has `describe_text`."""


class TwoTowerFamily(TextTowerFamily, TowerFamily):
    """Texts and images become vectors of one space. An image is one piece, whose embedding is one row."""

    tower_axes: ClassVar = {"pixels": {0: "batch"}}
    vision: Mapping[str, Any]  # the towers' configurations, with their defaults
    text: Mapping[str, Any]

    @property
    def embedding_width(self) -> int:
        return self.vector_width

    @property
    def image_tokens(self) -> int:
        return int(self.vision["image_size"] // self.vision["patch_size"]) ** 2

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return {"pixels": pixels[None]}

    def sample_piece_sizes(self) -> list[tuple[int, int]]:
        return [(self.vision["image_size"],) * 2]


def dense_of(family: Family, name: str, has_tanh: bool = False) -> Dense:
    family.checkpoint.find_prefix(f"{name}.weight")
    tensors = {each: x.astype(np.float32) for each, x in family.checkpoint.tensors(f"{name}.")}
    return Dense(tensors[f"{name}.weight"], tensors.get(f"{name}.bias"), has_tanh)


def unit_rows(rows: FloatArray, dimensions: int = 0) -> FloatArray:
    """The first `dimensions` values of each row, or all, scaled to length 1."""
    kept = rows[:, : dimensions or None].astype(np.float32)
    lengths = np.sqrt(np.square(kept).sum(axis=1, keepdims=True))
    return np.asarray(kept / lengths.clip(1e-12), np.float32)
