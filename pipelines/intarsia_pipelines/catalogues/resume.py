"""Decides which of a journal's answers still hold."""

import logging
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from intarsia.errors import ConfigError, Unavailable
from intarsia.settings import Settings
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.catalogues.questions import DEFAULT_PROMPT
from intarsia_pipelines.runs.blocking import wait_for
from intarsia_pipelines.runs.files import hash_of, stamp_of
from intarsia_pipelines.runs.fleets import names_fleet
from intarsia_pipelines.runs.journal import Entry, Journal
from intarsia_pipelines.runs.rows import Source
from intarsia_pipelines.runs.weights import fingerprint_of
from intarsia_runtime.checkpoints.peek import is_on_disk

log = logging.getLogger(__name__)


def answer_settings(options: Options, settings: Settings) -> dict[str, Any]:
    """All that shapes an answer besides its row, by flag. Stored journals may lack the newer ones."""
    newer = {"--per-field": options.per_field, "--fps": options.fps, "--num-frames": options.num_frames}
    return {
        "--model": settings.model,
        "--revision": settings.revision,
        "--subfolder": settings.subfolder,
        "--precision": settings.precision,
        "--prompt": list(options.prompts),
        "--prompt-column": options.prompt_column,
        "--schema": options.schema,
        "--detail": options.detail,
        "--max-pixels": options.max_pixels,
        "--max-tokens": options.max_tokens,
        "--temperature": options.temperature,
        "--seed": options.seed,
        "--pages": options.pages or settings.pdf_pages,
        "--dpi": options.dpi or settings.pdf_dpi,
    } | {flag: value for flag, value in newer.items() if value}


def caption_prompt(journal: Journal, options: Options) -> str:
    """A run ends with the default that it began with. A journal that notes none had the first."""
    is_begun = journal.has_answers and not options.overwrite
    return str(journal.get("caption_prompt", "Describe this image.")) if is_begun else DEFAULT_PROMPT


def reconcile(journal: Journal, source: Source, digest: str, options: Options, settings: Settings) -> None:
    """Leaves only answers that this run would give, or raises and changes nothing."""
    wanted = answer_settings(options, settings)
    # A model that is away, or that an older journal did not note, is taken to be unchanged.
    weights = _weights(settings) or journal.get("fingerprint", "")
    has_new_weights = weights != (journal.get("fingerprint") or weights)
    changed_urls = _changed_urls(journal, settings) if options.update and not options.overwrite else ()
    if options.overwrite and journal.get("starting_over") == [wanted, digest] and not has_new_weights:
        options = replace(options, overwrite=False, update=True)  # the same command, so it resumes
    with journal.transaction():
        journal.set("caption_prompt", caption_prompt(journal, options))
        if options.overwrite:
            journal.forget_all()
            journal.set("starting_over", [wanted, digest])
        if journal.has_answers:
            has_more_tokens = _check_settings(journal.get("settings"), wanted, options)
            note_weights(journal, weights, options, settings)
            _check_input(journal, source, digest, options, changed_urls)
            if options.retry_failed:
                journal.forget_failed(and_cut=has_more_tokens)
        is_asked_anew = options.overwrite or options.retry_failed or has_new_weights or changed_urls
        if is_asked_anew or not journal.get("round"):
            journal.start_round()
        if options.overwrite or options.update:
            journal.set("needs_scrub", True)
        journal.set("settings", wanted)
        journal.set("input", digest)
        journal.set("fingerprint", weights)


def note_finished(journal: Journal) -> None:
    """Answers that the output has lost leave the journal only now, so stopping a mistaken run keeps them."""
    journal.set("starting_over", None)
    if journal.get("needs_scrub"):
        journal.forget_unstaged()
        journal.scrub()
        journal.set("needs_scrub", False)


def note_weights(journal: Journal, fingerprint: str, options: Options, settings: Settings) -> None:
    """Raises if the journal's answers came from another model of the same name."""
    if fingerprint and journal.has_answers and journal.get("fingerprint", "") not in ("", fingerprint):
        raise ConfigError(
            f"{settings.model} has other weights or another chat template than when {options.out} "
            "was begun. Pass --overwrite to discard all answers and start again, or another --out"
        )
    if fingerprint:
        journal.set("fingerprint", fingerprint)


def _weights(settings: Settings) -> str:
    """Writing out a finished run needs neither its fleet nor a download."""
    with suppress(Unavailable):
        if names_fleet(settings) or is_on_disk(settings):
            return fingerprint_of(settings)
    return ""


def _check_settings(before: dict[str, Any], wanted: dict[str, Any], options: Options) -> bool:
    # A flag that is newer than the journal was not given then.
    before = {flag: None for flag, value in wanted.items() if value} | before
    changed = [flag for flag, value in before.items() if wanted.get(flag) != value]
    # Answers that ended by themselves would end the same under a higher limit.
    has_more_tokens = changed == ["--max-tokens"] and options.max_tokens > before["--max-tokens"]
    if has_more_tokens and options.retry_failed:
        log.warning("--max-tokens was %d; answers that were cut are asked again", before["--max-tokens"])
    elif changed:
        changes = "; ".join(f"{flag} was {str(before[flag] or 'not given')[:80]}" for flag in changed)
        hint = "--retry-failed to ask only for the cut answers, " if has_more_tokens else ""
        raise ConfigError(
            f"the settings have changed since {options.out} was begun ({changes}). "
            f"Pass {hint}--overwrite to discard all answers and start again, or another --out"
        )
    return has_more_tokens


def _changed_urls(journal: Journal, settings: Settings) -> set[str]:
    from intarsia_pipelines.catalogues.changed_links import changed_links  # here, since it is slow to import

    return wait_for(changed_links(journal.entries(), settings))


def _check_input(
    journal: Journal, source: Source, digest: str, options: Options, changed_urls: Container[str]
) -> None:
    change = "its rows differ" if digest != journal.get("input") else ""
    for entry in journal.entries():
        if entry.key in changed_urls or _has_other_file(entry, source):
            change = change or f"{entry.row.image} has other content"
            journal.forget_row(entry.key)
        if change and not options.update:
            raise ConfigError(
                f"the input has changed since {options.out} was begun ({change}). "
                "Pass --update to keep the answers of unchanged rows, or --overwrite to discard all answers"
            )
    if change:
        log.warning("the input has changed (%s); unchanged rows keep their answers", change)


def _has_other_file(entry: Entry, source: Source) -> bool:
    sent = [answer for answer in entry.answers.values() if answer.file_hash and not answer.error]
    if not sent or not isinstance(path := source.locate(entry.row.image), Path):
        return False
    if stamp_of(path) in ("", sent[0].file_stamp):
        return False
    return hash_of(path) != sent[0].file_hash
