"""Whatever goes wrong with a shelf, prompts are computed as if it were not there."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from intarsia.errors import describe
from intarsia.prefixes.shelf import Shelf
from intarsia.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

REST_SECONDS = 60.0


class Guard:
    """A shelf that fails or is too slow is left alone for a while, or each prompt would wait for it."""

    def __init__(self, shelves: Sequence[Shelf], metrics: Metrics, consequence: str) -> None:
        self._rest_until = {shelf: 0.0 for shelf in shelves if shelf.max_bytes}
        self._were_full: set[Shelf] = set()
        self._metrics = metrics
        self._consequence = consequence

    @property
    def shelves(self) -> list[Shelf]:
        return [shelf for shelf, until in self._rest_until.items() if until <= time.monotonic()]

    def note_full(self, shelf: Shelf) -> None:
        self._metrics.count("prefix_faults", store=shelf.name, cause="full")
        if shelf not in self._were_full:
            self._were_full.add(shelf)
            log.info("a prefix was not saved whole (%s): there is too little free room", shelf.name)

    @contextmanager
    def using(self, shelf: Shelf) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_slow = isinstance(error, TimeoutError)
            self._rest_until[shelf] = time.monotonic() + REST_SECONDS
            self._metrics.count("prefix_faults", store=shelf.name, cause="slow" if is_slow else "error")
            cause = "it is slower than computing" if is_slow else describe(error)
            log.warning("%s (%s): %s", self._consequence, shelf.name, cause)
