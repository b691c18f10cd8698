"""Compiles the kernels to object files. No kernel depends on a model's shapes, so this runs once."""

from collections.abc import Sequence
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from llvmlite import binding, ir

from intarsia_runtime.kernels.attention import PAGED, rotate
from intarsia_runtime.kernels.delta_net import convolve, delta_rule, gate_records
from intarsia_runtime.kernels.dense_attention import attend_densely, bundle_keys
from intarsia_runtime.kernels.experts import (
    add_experts,
    choose_experts,
    gather_tiles,
    multiply_tiles,
    sort_picks,
)
from intarsia_runtime.kernels.float_products import add_float_products
from intarsia_runtime.kernels.kept_formats import keep_levels, make_plain
from intarsia_runtime.kernels.language import F32, I32, Code, Float, Pointer, Words
from intarsia_runtime.kernels.library import OBJECT_FILES, Kernel, parameters
from intarsia_runtime.kernels.narrow_formats import round_weights
from intarsia_runtime.kernels.normed_rows import (
    add_normalised,
    average_rows,
    clamp_to_records,
    gate_clamped,
    gate_layer_input,
    normalise_heads,
)
from intarsia_runtime.kernels.products import KEPT_PRODUCTS, PRODUCTS, multiply_short, multiply_widest
from intarsia_runtime.kernels.rows import (
    add_rows,
    blend_rows,
    layer_norm,
    layer_norm_in_place,
    layer_norm_short,
    rms_norm,
    sum_table_rows,
)
from intarsia_runtime.kernels.scheduling import emit_scheduler
from intarsia_runtime.kernels.targets import Target
from intarsia_runtime.kernels.text_attention import attend_in_texts

KERNELS: tuple[Kernel, ...] = (
    *PRODUCTS.values(),
    add_float_products,
    round_weights,
    rms_norm,
    layer_norm,
    layer_norm_in_place,
    add_rows,
    blend_rows,
    rotate,
    convolve,
    delta_rule,
    gate_records,
    choose_experts,
    sort_picks,
    gather_tiles,
    multiply_tiles,
    add_experts,
    add_normalised,
    normalise_heads,
    clamp_to_records,
    gate_clamped,
    average_rows,
    gate_layer_input,
    *(kernel for paged in PAGED.values() for kernel in (paged.store, paged.attend, paged.merge)),
    bundle_keys,
    attend_densely,
    attend_in_texts,
    sum_table_rows,
)
_SHORT_KERNELS = (multiply_short, layer_norm_short)
FOR_QUANTISED: tuple[Kernel, ...] = (*KEPT_PRODUCTS.values(), multiply_widest, keep_levels, make_plain)


def usual_kernels(target: Target) -> tuple[Kernel, ...]:
    return KERNELS + _SHORT_KERNELS * target.has_short_products


def build(folder: Path, target: Target) -> None:
    """Compiles half in another process, since a first answer waits for this and LLVM uses one core."""
    # Not a fork, which can deadlock where a library has started threads.
    other = get_context("spawn").Process(target=build_half, args=(folder, target, 1))
    other.start()
    try:
        build_half(folder, target, 0)
    finally:
        other.join()
    if other.exitcode:
        raise RuntimeError(f"the process that compiles half of the kernels ended with {other.exitcode}")


def build_half(folder: Path, target: Target, half: int) -> None:
    _write(folder / OBJECT_FILES[half], target, usual_kernels(target)[half::2], with_scheduler=half == 0)


def build_for_quantised(folder: Path, target: Target) -> None:
    _write(folder / OBJECT_FILES[0], target, FOR_QUANTISED)


def _write(path: Path, target: Target, kernels: Sequence[Kernel], with_scheduler: bool = False) -> None:
    module, machine = optimised_module(target, kernels, with_scheduler)
    path.write_bytes(machine.emit_object(module))


def optimised_module(target: Target, kernels: Sequence[Kernel], with_scheduler: bool) -> tuple[Any, Any]:
    """The kernels as an LLVM module, and the machine that turns it into code."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    source = ir.Module()
    source.triple = "-".join([target.machine, *binding.get_process_triple().split("-")[1:]])
    for kernel in kernels:
        _emit_kernel(source, target, kernel)
    if with_scheduler:
        emit_scheduler(source, target)

    features = ",".join(f"+{feature}" for feature in target.features)
    machine = binding.Target.from_triple(source.triple).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small", jit=True
    )
    module = binding.parse_assembly(str(source))
    module.data_layout = str(machine.target_data)
    module.verify()
    # The kernels are unrolled and vectorised as written, so a few clean-up passes are enough.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module, machine


def _emit_kernel(module: Any, target: Target, kernel: Kernel) -> None:
    code = Code(module, target, kernel.__name__, 4)
    address, first, last, part = code.arguments
    words = code.pointer(Words, address)
    arguments: dict[str, object] = {}
    for index, (name, kind) in enumerate(parameters(kernel).items()):
        if issubclass(kind, Pointer):
            arguments[name] = code.pointer(kind, words[index])
        else:
            arguments[name] = words[index].to(I32).bits_as(F32, 0) if kind is Float else words[index]
    kernel(code, first, last, part, **arguments)
    code.finish()
