"""Loads the compiled kernels, which are built on first use and kept as an artifact."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding

from intarsia_runtime.artifacts import load_artifact
from intarsia_runtime.kernels.targets import Target

OBJECT_FILES = ("kernels-1.o", "kernels-2.o")

# Emits the code of one task, given (code, first item, last item, part) and its own arguments by keyword.
Kernel = Callable[..., None]


@cache
def parameters(kernel: Kernel) -> dict[str, type]:
    """The kernel's own arguments, in the order of their words in an operation."""
    shared = ("code", "first", "last", "part", "return")
    return {name: kind for name, kind in kernel.__annotations__.items() if name not in shared}


class Library:
    def __init__(self, folder: Path, *more: Path) -> None:
        """Links the object files in `folder` with `more` of them."""
        self.name = folder.name  # changes with the source and the target
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
        # llvmlite's memory manager keeps code and constants together, within reach of short addresses.
        # It aborts on an object that names outside symbols, so the kernels name none.
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine, use_lmm=True)
        for path in (*(folder / name for name in OBJECT_FILES), *more):
            self._engine.add_object_file(str(path))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        if not (address := self._engine.get_function_address(name)):
            raise ValueError(f"{name} is not compiled: list it in compiler.KERNELS")
        return int(address)


@cache
def load_library(cache_dir: Path, target: Target, for_quantised: bool = False) -> Library:
    """The kernels that only quantised checkpoints need are built apart, so that other models start sooner."""
    depends_on = {
        "target": target,
        "system": binding.get_process_triple(),
        "llvmlite": llvmlite.__version__,
    }
    builder = "intarsia_runtime.kernels.compiler:build"
    folder, library = load_artifact(Library, cache_dir, "cpu-kernels", depends_on, builder, target)
    if not for_quantised:
        return library

    def load_both(own: Path) -> Library:
        return Library(folder, own / OBJECT_FILES[0])

    depends_on["for"], builder = "quantised checkpoints", f"{builder}_for_quantised"
    return load_artifact(load_both, cache_dir, "cpu-kernels", depends_on, builder, target)[1]
