"""A search for a caller that blocks, on the fleet that it names or on a stack of its own."""

import asyncio
import importlib
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TypeVar

from intarsia.errors import ImageError, InvalidRequest
from intarsia.settings import Settings
from intarsia_pipelines.results import Match, OnProgress, Progress
from intarsia_pipelines.runs.blocking import Emit, results_of
from intarsia_pipelines.runs.files import read_file
from intarsia_pipelines.runs.fleets import names_fleet
from intarsia_pipelines.runs.weights import fleet_offers
from intarsia_pipelines.searching.embedding import cause_of, fleet_model, open_embedder
from intarsia_pipelines.searching.index import index_path, open_index
from intarsia_pipelines.searching.indexing import add_pending, look_through
from intarsia_pipelines.searching.options import DEFAULT_MODEL, DEFAULT_TOP, Options, QueryOptions

log = logging.getLogger(__name__)

T = TypeVar("T")


def find_matches(options: QueryOptions, settings: Settings, on_progress: OnProgress | None) -> list[Match]:
    if bool(options.query.strip()) == (options.like is not None):
        raise InvalidRequest("give either words to look for, or a picture with --like", "query")
    if options.query != options.query.encode(errors="replace").decode():
        raise InvalidRequest("the query is not Unicode text", "query")
    return _run(lambda progress: _matches(options, settings, progress), options, on_progress)


def find_duplicates(options: Options, settings: Settings, on_progress: OnProgress | None) -> list[list[Path]]:
    return _run(lambda progress: _duplicates(options, settings, progress), options, on_progress)


def _run(work: Callable[[Progress], Awaitable[T]], options: Options, on_progress: OnProgress | None) -> T:
    if not options.folder.is_dir():
        raise InvalidRequest(f"{options.folder} is not a folder", "folder")
    if options.html:
        from intarsia_pipelines.searching.page import check_target

        check_target(options.html)
    progress = Progress(0, "files")

    async def emit_result(emit: Emit[T]) -> None:
        await emit(await work(progress))

    [result] = results_of(emit_result, progress, on_progress)
    return result


async def _matches(options: QueryOptions, settings: Settings, progress: Progress) -> list[Match]:
    folder, example = options.folder, read_file(options.like, settings) if options.like else None
    settings = settings.model_copy(update={"model": await _model(settings)})
    with open_index(index_path(settings.data_dir, settings.model), folder) as index:

        async def look() -> None:
            await look_through(folder, index)
            progress.total = index.reconcile(options.retry_failed)
            importlib.import_module("numpy")  # while the stack still starts, and not before

        looking = asyncio.create_task(look())
        async with AsyncExitStack() as held:
            held.callback(looking.cancel)
            embedder = await held.enter_async_context(open_embedder(settings))
            try:
                query = await (
                    embedder.of_words(options.query) if example is None else embedder.of_example(example)
                )
            except ImageError as error:
                raise ImageError(f"{options.like}: {cause_of(error)}", "like") from None
            await looking
            if index.adopt(embedder.fingerprint):
                log.warning("the weights of %s have changed, so its index is made again", settings.model)
                progress.total = index.reconcile(False)
            await add_pending(index, folder, settings, progress, embedder.content_of)
        from intarsia_pipelines.searching.ranking import best

        found = best(index.items(), query, options.top or DEFAULT_TOP)
    matches = [Match(folder / os.fsdecode(name), page, score) for name, page, score in found]
    if options.html:
        from intarsia_pipelines.searching.page import Page

        title = f"Like {options.like.name}" if options.like else options.query
        await Page(options.html, folder, settings).show_matches(title, matches, settings.model)
    return matches


async def _duplicates(options: Options, settings: Settings, progress: Progress) -> list[list[Path]]:
    from intarsia_pipelines.searching.copies import Copies
    from intarsia_pipelines.searching.likeness import RULES_VERSION
    from intarsia_pipelines.searching.page import Page

    folder = options.folder
    with open_index(index_path(settings.data_dir, "--duplicates"), folder) as index:
        index.adopt(str(RULES_VERSION))
        await look_through(folder, index)
        progress.total, copies = index.reconcile(options.retry_failed), Copies(index, folder, settings)
        await add_pending(index, folder, settings, progress, copies.content_of)
        groups = (await copies.groups(progress))[: options.top]
    if options.html:
        await Page(options.html, folder, settings).show_groups(groups)
    return groups


async def _model(settings: Settings) -> str:
    named = settings.model if "model" in settings.model_fields_set else ""
    if names_fleet(settings):
        return fleet_model(await fleet_offers(settings), named)
    place = Path(named).expanduser()
    return str(place.resolve()) if named and place.is_dir() else named or DEFAULT_MODEL
