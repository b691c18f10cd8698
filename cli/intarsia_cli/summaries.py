"""Runs a pipeline as a command: with a bar, a summary at the end, and an exit status."""

from contextlib import closing
from heapq import nsmallest
from pathlib import Path

from intarsia.settings import Settings
from intarsia_cli.progress import Display, say
from intarsia_pipelines.catalogues.options import Options as CatalogueOptions
from intarsia_pipelines.documents.options import Options as DocumentOptions

SOME_FAILED_STATUS = 3
FAILURES_SHOWN = 5
SKIPPED_SHOWN = 100


def run_batch(options: CatalogueOptions, settings: Settings) -> int:
    from intarsia_pipelines.catalogues.run import make_catalogue

    display, num_noted, column = Display(), 0, None
    failures: list[tuple[int, str, str]] = []
    with display.showing(), closing(make_catalogue(options, settings, display)) as records:
        for record in records:
            if column := record.notes_column:
                num_noted += bool(record.cells[column])
            if record.error:
                failure = record.position, record.label, record.error
                failures = nsmallest(FAILURES_SHOWN, [*failures, failure])
    for position, label, error in failures:
        say(f"Row {position}{f' ({label})' if label else ''}: {error}")
    rows, written = display.progress, " and ".join(map(str, filter(None, (options.out, options.html))))
    say(f"Wrote {written}: {rows.total - rows.failed:,} rows answered, {rows.failed:,} failed")
    if rows.cut:
        say(f"Rows with an answer cut at the token limit or in a loop (see finish_reason): {rows.cut:,}")
    if num_noted:
        say(f"Rows with a value that was left empty or cut (see {column}): {num_noted:,}")
    if rows.failed:
        say("The output has each error; --retry-failed asks those rows again")
    return SOME_FAILED_STATUS if rows.failed else 0


def run_convert(options: DocumentOptions, settings: Settings) -> int:
    from intarsia_pipelines.documents.run import convert_documents

    display = Display()
    with display.showing(), closing(convert_documents(options, settings, display)) as results:
        files = sorted(results, key=lambda file: file.position)
    for file in files:
        if not file.path:
            say(f"{file.source}: failed: {file.error}")
        elif file.path.stem != Path(file.source).stem:
            say(f"{file.source}: written as {file.path.name}")
        for page in sorted({*file.faults, *file.doubts}):
            for note in filter(None, (file.faults.get(page), *file.doubts.get(page, ()))):
                say(f"{file.source}, page {page}: {note}")
    pages, num_failed = display.progress, sum(not file.path for file in files)
    num_faults, num_doubts = sum(len(file.faults) for file in files), sum(len(file.doubts) for file in files)
    for name in pages.skipped[:SKIPPED_SHOWN]:
        say(f"{name}: skipped: it is not a PDF, a picture, or a DOCX, PPTX, XLSX or HTML file")
    if len(pages.skipped) > SKIPPED_SHOWN:
        say(f"{len(pages.skipped) - SKIPPED_SHOWN:,} more files were skipped")
    lost = [f"{num_failed:,} failed"] if num_failed or not pages.skipped else []
    lost += [f"{len(pages.skipped):,} skipped"] if pages.skipped else []
    say(
        f"Files in {options.out}: {len(files) - num_failed:,} converted, {', '.join(lost)}. "
        f"Pages: {pages.total:,} in all, {pages.total - pages.resumed:,} read in this run, "
        f"{num_faults:,} cut, looped or unreadable, {num_doubts:,} with marked doubts, "
        f"{sum(len(file.unchecked) for file in files):,} with no text layer to check against"
    )
    if pages.failed or pages.cut:
        say("--retry-failed reads again the pages that failed or were cut")
    return SOME_FAILED_STATUS if num_failed or num_faults else 0
