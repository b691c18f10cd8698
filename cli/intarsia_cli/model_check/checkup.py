"""Opens each part of a model as the services would, compares it, and notes what it could not compare."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import torch
import transformers

from intarsia.errors import ConfigError, describe
from intarsia.settings import Settings
from intarsia.tensors import FloatArray
from intarsia_cli.model_check.decoder import (
    compare_answer,
    compare_frequencies,
    compare_stages,
    conversation_of,
    mean_divergence,
)
from intarsia_cli.model_check.reference import Noise, Reference
from intarsia_cli.model_check.report import FAULT, Finding, Report, limits_of
from intarsia_cli.model_check.samples import PASSAGE, picture
from intarsia_cli.model_check.towers import Embedded, compare_image, compare_texts, embed_picture
from intarsia_runtime.checkpoints.gguf.checkpoint import GgufCheckpoint
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.models.base import DecoderFamily, Family, TowerFamily
from intarsia_runtime.models.embedders import EmbedderFamily, TextTowerFamily, TwoTowerFamily
from intarsia_runtime.models.text_tower import TextTower
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_runtime.tokenizers.for_embedders import TextReader
from intarsia_vision.encoders import open_encoder
from intarsia_worker.runners import open_runner

log = logging.getLogger(__name__)

_TIMES_USUAL = 3


def check_model(family: Family, settings: Settings) -> Report:
    """Raises ConfigError if the model cannot be served at all."""
    torch.set_num_threads(settings.threads or allowed_cores())
    transformers.logging.set_verbosity_error()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return _Checkup(family, settings).run()


class _Checkup:
    def __init__(self, family: Family, settings: Settings) -> None:
        self._family, self._settings = family, settings
        self._report, self._reference = Report(settings.model), Reference(family)
        self._image: Embedded | None = None  # both are set once the two sides give the same shape
        self._their_image: FloatArray | None = None
        self._is_gguf = isinstance(family.checkpoint, GgufCheckpoint)

    def run(self) -> Report:
        family = self._family
        if isinstance(family, TowerFamily):
            self._image_tower(family)
        if isinstance(family, TextTowerFamily):
            self._text_tower(family)
        if isinstance(family, DecoderFamily):
            self._decoder(family)
        if self._report.findings:
            self._report.not_compared += self._shared_parts()
        return self._report

    def _image_tower(self, family: TowerFamily) -> None:
        with closing(open_encoder(family, self._settings)[0]) as encoder:
            self._report.runs_on["Tower"] = f"{encoder.name} on {encoder.device}, {encoder.precision}"
            ours = embed_picture(family, encoder)
        with self._attempt("the tower", self._report.skipped):
            theirs = self._reference.embed(picture())
            self._report.findings.append(compare_image(ours, theirs, encoder.precision))
            if ours.rows.shape == theirs.shape:
                self._image, self._their_image = ours, theirs
        if self._image and isinstance(family, DecoderFamily) and not self._is_gguf:
            with self._attempt("the tokens around an image", self._report.not_compared):
                theirs_around = self._reference.image_token_ids(picture(), family.image_marker)
                # Theirs may begin and end with text, which we keep apart.
                is_same = _spelt(ours.plan.token_ids) in _spelt(theirs_around)
                detail = f"in a picture's {len(ours.plan.token_ids)} tokens"
                self._report.findings.append(Finding("Layout", "differences", int(not is_same), 0, detail))

    def _text_tower(self, family: TextTowerFamily) -> None:
        tower = TextTower(family)
        with closing(open_encoder(tower, self._settings)[0]) as encoder:
            self._report.runs_on["Text tower"] = f"{encoder.name} on {encoder.device}, {encoder.precision}"
            passage = PASSAGE.lower() if family.rules.lowers else PASSAGE
            self._tokens(passage, TextReader(family, self._settings.cache_dir).words(passage))
            with self._attempt("the text tower", self._report.skipped):
                self._report.findings += compare_texts(
                    family, tower, encoder, self._reference, self._settings
                )

    def _decoder(self, family: DecoderFamily) -> None:
        report, tokenizer = self._report, load_tokenizer(family)
        if self._settings.backend == "vllm":
            report.skipped.append("the decoder: --backend vllm runs it in another program")
            return
        runner, trace = open_runner(family, self._settings), None
        report.runs_on["Decoder"] = f"{runner.name} on {runner.device}, {runner.precision}"
        conversation = conversation_of(family, tokenizer, self._image)
        if (count := len(conversation.token_ids)) > runner.num_blocks * runner.block_size:
            raise ConfigError(f"the KV pool cannot hold the sample's {count} tokens; raise --kv-cache-mb")
        token_ids, image_rows = conversation.token_ids.tolist(), conversation.image_rows.tolist()
        follow = partial(self._reference.trace, token_ids, image_rows, conversation.num_scored)
        with self._attempt("the decoder", report.skipped):
            trace = follow()
        if trace is None:
            return
        self._tokens(PASSAGE, tokenizer.encode_text(PASSAGE))
        with self._attempt("the rotary frequencies", report.not_compared):
            theirs = self._reference.rotary_frequencies()
            report.findings.append(compare_frequencies(conversation.rotary.frequencies, theirs))
        limits = limits_of(runner.precision, (each.bits for each in family.decoder_roundings().values()))
        if errors := compare_stages(runner, conversation, trace, self._their_image):
            worst = max(errors, key=errors.__getitem__)
            departing = [name for name, error in errors.items() if error > limits.stage]
            report.first_departure = next(iter(departing), None)
            detail = f"in {worst}, the worst of {len(errors)} stages"
            detail += f"; {len(departing)} over the limit" if departing else ""
            report.findings.append(Finding("Layers", "error", errors[worst], limits.stage, detail))
        else:
            report.not_compared.append(f"the decoder's layers one by one: {runner.name} runs them as a whole")
        answer = compare_answer(runner, conversation, trace, limits, family.decoder.pools)
        if answer.measure == "KL" and not answer.is_sound and report.verdict != FAULT:
            # Some models make much of small errors, so see what this one makes of rounding.
            with Noise(limits.noise):
                usual = mean_divergence(follow().outputs, trace.outputs)
            answer = replace(answer, limit=max(answer.limit, _TIMES_USUAL * usual))
            report.is_sensitive = answer.is_sound
        report.findings.append(answer)
        report.not_compared.append(f"the chat template, and contexts of over {count} tokens")

    def _tokens(self, text: str, ours: list[int]) -> None:
        if self._is_gguf:
            return
        with self._attempt("the tokenizer", self._report.not_compared):
            theirs = self._reference.tokenizer(text, add_special_tokens=False)["input_ids"]
            differences = sum(map(int.__ne__, ours, theirs)) + abs(len(ours) - len(theirs))
            detail = f"in a text's {len(theirs)} tokens"
            self._report.findings.append(Finding("Tokens", "differences", differences, 0, detail))

    def _shared_parts(self) -> list[str]:
        """What both sides take from Intarsia, so that a fault in it would not show."""
        family, checkpoint = self._family, self._family.checkpoint
        pools = isinstance(family, EmbedderFamily) and not isinstance(family, TwoTowerFamily)
        parts = {
            "the reading of the GGUF file: its weights, settings and tokenizer": self._is_gguf,
            "the unpacking of the quantised weights": checkpoint.roundings and not self._is_gguf,
            "the merging of the adapter": checkpoint.adapter_folder,
            "the rules for prompts and pooling": pools,
        }
        gaps = [f"{part}, which both sides take from Intarsia" for part, applies in parts.items() if applies]
        return gaps + ["the weights from before the file was quantised"] * bool(checkpoint.roundings)

    @contextmanager
    def _attempt(self, part: str, gaps: list[str]) -> Iterator[None]:
        """Notes in `gaps` if Transformers cannot do its share."""
        try:
            yield
        except Exception as error:  # it raises all kinds
            log.debug("Transformers failed on %s", part, exc_info=True)
            checkpoint = self._family.checkpoint
            if (kind := checkpoint.config["model_type"]) not in transformers.CONFIG_MAPPING:
                gaps.append(f"{part}: Transformers has no code for the model type {kind}")
            elif checkpoint.holds_only_ir:
                gaps.append(f"{part}: the folder has only OpenVINO IR, which Transformers cannot read")
            else:
                gaps.append(f"{part}: Transformers failed ({describe(error)})")


def _spelt(token_ids: Iterable[int]) -> str:
    return f" {' '.join(map(str, token_ids))} "
