"""Which model drafts: the one that --draft-model names, the checkpoint's own, or a known sibling."""

import logging

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia_runtime.cpu import available_memory
from intarsia_runtime.models import load_family
from intarsia_runtime.models.base import DecoderFamily, DraftFamily, Family
from intarsia_runtime.models.siblings import count_weights, sibling_of
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.drafting.base import Drafter
from intarsia_worker.engine.drafting.own_layers import OwnLayersDrafter
from intarsia_worker.engine.drafting.small_model import LANE_TOKENS, LANES, SmallModel
from intarsia_worker.runners.base import Runner

log = logging.getLogger(__name__)

_DRAFTING = "drafting with %s; --draft-model none turns this off"
_COMPARED_TOKENS = 2048
_LEAST_SHARED = 0.98  # of the decoder's words; some that were added later may differ
_SPARE_BYTES_PER_WEIGHT = 8  # a sibling and its full lanes take up to a third of this


def drafter_settings(settings: Settings, model: str) -> Settings:
    """A small model runs on the native kernels, wherever the decoder runs."""
    own = {"model": model, "precision": "int4", "kv_precision": "auto", "max_model_len": LANES * LANE_TOKENS}
    unset = dict.fromkeys(("revision", "subfolder", "chat_template", "kv_cache_mb"))
    return settings.model_copy(update=own | unset)


def open_drafter(
    family: DecoderFamily, tokenizer: Tokenizer, runner: Runner, settings: Settings
) -> Drafter | None:
    """The one that is there from the start. Raises ConfigError if --draft-model cannot draft."""
    if not _may_draft(family, runner, settings):
        if settings.named_draft_model:
            log.warning("--draft-model is not used, since this model and these settings allow no drafts")
        return None
    if not (model := settings.named_draft_model):
        return _open_own_layers(family, tokenizer, runner)
    try:
        small = load_family(own := drafter_settings(settings, model))
        if isinstance(small, DecoderFamily) and (
            small.decoder.pools
            or not _share_words(tokenizer, load_tokenizer(small), family.decoder.vocab_size)
        ):
            raise ConfigError(f"it does not write with the vocabulary of {settings.model}")
        return open_other_model(small, family, runner, own)
    except ConfigError as error:
        raise ConfigError(f"--draft-model {model}: {error.message}") from None


def wanted_sibling(family: DecoderFamily, tokenizer: Tokenizer, runner: Runner, settings: Settings) -> str:
    """For a decoder that has no drafter yet. Empty if there is none, or no room for it."""
    if runner.name != "native" or not _may_draft(family, runner, settings):
        return ""
    if not (sibling := sibling_of(family.decoder, tokenizer)):
        return ""
    # The decoder's weights are mapped, so they count as available. Each takes a byte at most.
    spare = (available_memory() - count_weights(family.decoder)) // max(1, settings.workers)
    if spare < _SPARE_BYTES_PER_WEIGHT * sibling.num_weights:
        log.info("%s could draft, but memory is short; --draft-model overrides this", sibling.model)
        return ""
    return sibling.model


def open_other_model(other: Family, family: DecoderFamily, runner: Runner, settings: Settings) -> Drafter:
    """`settings` name `other`. Any thread may call this."""
    if isinstance(other, DecoderFamily):
        return open_small_model(other, family, settings)
    if not isinstance(other, DraftFamily):
        raise ConfigError("it has no decoder")
    runner.add_draft_layers(other.layers_for(family))
    log.info(_DRAFTING, settings.model)
    return OwnLayersDrafter(runner)


def open_small_model(small: DecoderFamily, family: DecoderFamily, settings: Settings) -> Drafter:
    from intarsia_worker.runners.native import NativeRunner

    drafter = SmallModel(small, NativeRunner(small, settings), family.decoder.vocab_size)
    log.info(_DRAFTING, settings.model)
    return drafter


def _open_own_layers(family: DecoderFamily, tokenizer: Tokenizer, runner: Runner) -> Drafter | None:
    if layers := family.draft_layers:
        if runner.draft_spec:
            log.info(_DRAFTING, layers.name)
            num_words = min((token.id for token in tokenizer.control_tokens.values()), default=0)
            return OwnLayersDrafter(runner, num_words if 2 * num_words > family.decoder.vocab_size else 0)
        if runner.name != "native":
            log.info("the model drafts with %s only on the native back end", layers.name)
    return None


def _may_draft(family: DecoderFamily, runner: Runner, settings: Settings) -> bool:
    is_wanted = settings.speculative_tokens > 0 and settings.draft_model != "none"
    return is_wanted and runner.can_speculate and not family.decoder.pools


def _share_words(large: Tokenizer, small: Tokenizer, vocab_size: int) -> bool:
    """Control tokens and padding spell nothing, and do not count."""
    token_ids = range(0, vocab_size, max(1, vocab_size // _COMPARED_TOKENS))
    same = [word == small.token_bytes(each) for each in token_ids if (word := large.token_bytes(each))]
    return sum(same) >= _LEAST_SHARED * len(same)
