"""Programs of kernel calls, and the team of threads that runs one in a single native call."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia_runtime.kernels import scheduling
from intarsia_runtime.kernels.experts import multiply_tiles
from intarsia_runtime.kernels.formats import GROUP, Matrix
from intarsia_runtime.kernels.language import Bytes, Float, Floats, Int, Ints
from intarsia_runtime.kernels.library import Kernel, Library, parameters
from intarsia_runtime.kernels.memory import allocate
from intarsia_runtime.kernels.narrow_formats import groups_and_bits
from intarsia_runtime.kernels.products import GATED, TASK_ROWS, Finish, multiply_short, product_for

# A string names a value that is given with each run. Arrays are C-contiguous and passed by address.
Argument = int | float | str | NDArray[Any] | None

_ELEMENTS: dict[type, type] = {
    Bytes: np.int8,
    Ints: np.int32,
    Floats: np.float32,
}


class Program:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._words: list[int] = []
        self._places: dict[str, list[int]] = {}
        self._kinds: dict[str, type] = {}  # of the named values
        self._arrays: list[NDArray[Any]] = []  # kept alive
        self._table: NDArray[np.int64] | None = None

    def add(
        self, kernel: Kernel, count: int | str, per_task: int, parts: int | str = 1, /, **arguments: Argument
    ) -> None:
        """Run `kernel` over `count` items, `per_task` at a time, once for each of `parts`.

        Raises TypeError or ValueError, and adds nothing, if the call does not fit the kernel or the table.
        """
        own = parameters(kernel)
        _check_call(kernel.__name__, count, per_task, parts, own.keys() ^ arguments.keys(), len(own))
        kinds: dict[str, type] = {"the count": Int, "the task size": Int, "the parts": Int, **own}
        values = [count, per_task, parts, *(arguments[name] for name in own)]
        words, places, named = [self._library.address(kernel.__name__)], [], dict(self._kinds)
        for (name, kind), value in zip(kinds.items(), values, strict=True):
            if not isinstance(value, str) or kind is Float:
                words.append(_as_word(value, kind, f"{name} of {kernel.__name__}"))
                continue
            if named.setdefault(value, kind) is not kind:
                raise TypeError(f"{value} is used both as {named[value].__name__} and as {kind.__name__}")
            places.append((value, len(self._words) + len(words)))
            words.append(0)
        for name, place in places:
            self._places.setdefault(name, []).append(place)
        self._words += words + [0] * (scheduling.OPERATION_WORDS - len(words))
        self._arrays += [value for value in values if isinstance(value, np.ndarray)]
        self._kinds, self._table = named, None

    def multiply(
        self,
        inputs: Argument,
        rows: int | str,
        matrix: Matrix,
        finish: Finish,
        out: Argument,
        is_short: bool = False,
    ) -> None:
        product, parts, arguments = _product(matrix, finish, out)
        self.add(
            multiply_short if is_short else product,
            rows,
            TASK_ROWS,
            parts,
            inputs=inputs,
            rows=rows,
            **arguments,
        )

    def multiply_experts(
        self, inputs: str, tiles: str, num_tiles: str, matrices: Matrix, finish: Finish, out: str
    ) -> None:
        """`matrices` is [experts, blocks], and each tile (see `experts`) names its own."""
        product, parts, arguments = _product(matrices[0], finish, out)
        arguments |= {"matrix": matrices.view(np.int8), "expert_bytes": matrices[0].nbytes}
        address = self._library.address(product.__name__)
        self.add(
            multiply_tiles, num_tiles, 1, parts, product=address, tiles=tiles, inputs=inputs, **arguments
        )

    def bind(self, values: Mapping[str, int | NDArray[Any]]) -> NDArray[np.int64]:
        """The table of operations, with the named values checked and filled in."""
        if self._table is None:
            self._table = np.array(self._words, np.int64)
            self._targets = np.array([place for places in self._places.values() for place in places], np.intp)
            self._sources = np.array(
                [i for i, places in enumerate(self._places.values()) for _ in places], np.intp
            )
        words = np.array([_as_word(values[name], self._kinds[name], name) for name in self._places], np.int64)
        self._table[self._targets] = words[self._sources]
        return self._table


def _product(matrix: Matrix, finish: Finish, out: Argument) -> tuple[Kernel, int, dict[str, Argument]]:
    """The kernel, its parts, and the arguments that do not describe the inputs."""
    parts = len(matrix) // 2 if finish in GATED else len(matrix)
    groups, _ = groups_and_bits(matrix)
    arguments: dict[str, Argument] = {
        "groups": groups,
        "matrix": matrix.view(np.int8),
        "finish": finish,
        "out": out if finish <= Finish.ADD else None,
        "out_width": parts * GROUP,
        "out_records": None if finish <= Finish.ADD else out,
    }
    return product_for(matrix), parts, arguments


def _check_call(
    kernel: str, count: int | str, per_task: int, parts: int | str, mismatched: Set[str], num_arguments: int
) -> None:
    if mismatched:
        raise TypeError(f"{kernel} lacks, or does not take: {', '.join(sorted(mismatched))}")
    if num_arguments > (most := scheduling.OPERATION_WORDS - scheduling.ARGUMENTS):
        raise ValueError(f"{kernel} has {num_arguments} arguments, and an operation holds {most}")
    if per_task < 1:
        raise ValueError(f"a task of {kernel} needs at least one item")
    count, parts = (1 if isinstance(number, str) else number for number in (count, parts))
    if min(count, parts) < 0 or -(-count // per_task) * parts > scheduling.MAX_TASKS:
        raise ValueError(f"{kernel} must have from 0 to {scheduling.MAX_TASKS} tasks")


def _as_word(value: object, kind: type, name: str) -> int:
    """A kernel trusts its words, so a value of the wrong kind would be read as garbage or as an address."""
    if kind is Int and isinstance(value, int | np.integer):
        return int(value)
    if kind is Float and isinstance(value, int | float | np.floating):
        return int(np.array(value, np.float32).view(np.int32))
    if kind in _ELEMENTS and value is None:
        return 0
    if kind in _ELEMENTS and isinstance(value, np.ndarray) and value.dtype == _ELEMENTS[kind]:
        if not value.flags.c_contiguous:
            raise ValueError(f"{name} must be contiguous")
        return value.ctypes.data
    found = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else repr(value)
    raise TypeError(f"{name} takes {kind.__name__}, not {found}")


class Team:
    """The caller and `threads - 1` assistants, which stay in native code and sleep between programs."""

    def __init__(self, library: Library, threads: int) -> None:
        self._state = allocate((scheduling.QUEUES + threads * scheduling.LINE,), np.int64)
        self._state[[scheduling.THREADS, scheduling.ALIVE]] = threads, 1
        self._address = self._state.ctypes.data
        self._run, assist = _entry(library, "run"), _entry(library, "assist")
        libc = ctypes.CDLL(None)
        for word, name in enumerate(scheduling.PTHREAD_CALLS, scheduling.C_FUNCTIONS):
            self._state[word] = ctypes.cast(libc[f"pthread_{name}"], ctypes.c_void_p).value
        libc.pthread_mutex_init(ctypes.c_void_p(self._state[scheduling.MUTEX :].ctypes.data), None)
        libc.pthread_cond_init(ctypes.c_void_p(self._state[scheduling.CONDITION :].ctypes.data), None)
        assistants = [
            threading.Thread(target=assist, args=(self._address, index), name="kernels", daemon=True)
            for index in range(1, threads)
        ]
        # This holds the code and the state for as long as a thread may use them.
        self.close = weakref.finalize(self, _disband, library, self._state, assistants)
        for assistant in assistants:
            assistant.start()

    def run(self, program: Program, values: Mapping[str, int | NDArray[Any]]) -> None:
        table = program.bind(values)
        self._state[scheduling.TABLE] = table.ctypes.data
        self._state[scheduling.LENGTH] = len(table) // scheduling.OPERATION_WORDS
        self._run(self._address, 0)


def _entry(library: Library, name: str) -> Callable[[int, int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(library.address(f"team_{name}"))


def _disband(library: Library, state: NDArray[np.int64], assistants: Sequence[threading.Thread]) -> None:
    _entry(library, "dismiss")(state.ctypes.data, 0)
    for assistant in assistants:
        if assistant.is_alive():
            assistant.join()
