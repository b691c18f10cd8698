"""The fields of a request that say how tokens are drawn, under the names that other servers give them."""

import json
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from intarsia.jobs.openai_messages import UINT32_MAX, Count
from intarsia.jobs.request_validation import Schema
from intarsia.v1 import jobs_pb2

Size = Annotated[int, Field(ge=0, le=UINT32_MAX)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Stops = Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)]

_FROM_CHECKPOINT = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")


def _as_limit(limit: Any) -> Any:
    """llama.cpp and Ollama write "no limit" as -1 or -2, and some programs as their largest number."""
    return None if isinstance(limit, int | float) and (limit in (-1, -2) or limit > UINT32_MAX) else limit


def _as_biases(biases: Any) -> Any:
    """llama.cpp takes a list of pairs."""
    are_pairs = isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases)
    return (
        {str(token_id): -100 if bias is False else bias for token_id, bias in biases} if are_pairs else biases
    )


TokenLimit = Annotated[Count | None, BeforeValidator(_as_limit)]
Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_as_biases)]


class RepetitionDetection(Schema):
    max_pattern_size: Size = 0
    min_pattern_size: Size = 0
    min_count: Size = 0


class SamplingFields(Schema):
    """Where a request gives several names for one field, the first wins and the others are ignored."""

    max_tokens: TokenLimit = Field(
        default=None,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict", "num_predict"
        ),
    )
    temperature: float = 1
    top_p: float | None = None
    top_k: int = Field(default=0, ge=-1, le=UINT32_MAX)  # other servers spell "all" as -1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = Field(
        default=None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    no_repeat_ngram_size: Size = 0
    repetition_detection: RepetitionDetection | None = None
    logit_bias: Biases = Field(default_factory=dict)
    stop: Stops = Field(default_factory=list, validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: list[TokenId] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)  # signed or not

    def sampling(self, json_schema: dict[str, Any] | None = None) -> jobs_pb2.Sampling:
        """A field that asks for nothing stays unset, so that it is no need."""
        sampling = jobs_pb2.Sampling(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            logit_bias=self.logit_bias,
            stop=[stop for stop in self.stop if stop],  # forms send "" for none
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=None if self.skip_special_tokens else False,
            seed=self.seed - 2**64 if self.seed and self.seed >= 2**63 else self.seed,
        )
        if json_schema is not None:
            sampling.json_schema = json.dumps(json_schema, ensure_ascii=False, separators=(",", ":"))
            sampling.shows_schema = True
        if (loop := self.repetition_detection) and (loop.max_pattern_size or loop.min_pattern_size):
            sampling.repetition_detection.max_pattern_size = loop.max_pattern_size
            sampling.repetition_detection.min_pattern_size = loop.min_pattern_size
            sampling.repetition_detection.min_count = loop.min_count
        # The checkpoint's values go together: its top-k of 1 would undo the request's own temperature.
        if "temperature" not in self.model_fields_set:
            sampling.from_checkpoint.extend(n for n in _FROM_CHECKPOINT if n not in self.model_fields_set)
        return sampling
