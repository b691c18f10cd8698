"""A Transformers model that reads each weight when it is used, and holds only the latest two."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from intarsia.errors import ConfigError
from intarsia_cli.model_check.translation import further_rules
from intarsia_runtime.checkpoints.checkpoint import Checkpoint

_SLAB_VALUES = 1 << 22  # of a matrix, in fp32 at a time
_CPU = torch.device("cpu")
_PICKING = (torch.ops.aten.embedding.default, torch.ops.aten.select.int)


class _Weight(Tensor):
    """Passes for fp32, and has no values. `read` gives them in the checkpoint's type."""

    read: Callable[[], Tensor]
    _is_param = True  # so that it counts as a Parameter

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and isinstance(args[1], cls):
            return _linear(*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in _PICKING:  # a table's rows, or one expert
            return function(args[0].read(), *args[1:]).float()
        args, kwargs = tree_map_only(cls, lambda weight: weight.read().float(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _linear(rows: Tensor, weight: _Weight, bias: Tensor | None = None) -> Tensor:
    slabs = weight.read().split(max(1, _SLAB_VALUES // weight.shape[1]))
    out = torch.cat([functional.linear(rows, slab.float()) for slab in slabs], dim=-1)
    return out if bias is None else out + bias


def lazy_model(loader: Any, config: Any, checkpoint: Checkpoint) -> Any:
    """Transformers' own rules say which of the checkpoint's tensors make each weight."""
    with torch.device("meta"):
        model = loader.from_config(
            config, dtype=torch.float32, experts_implementation="eager", trust_remote_code=False
        ).eval()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # fills the buffers, such as the rotary frequencies

    readers = dict(_readers(model, checkpoint))
    for one, other in model.all_tied_weights_keys.items():
        if known := readers.get(one) or readers.get(other):
            readers = {one: known, other: known} | readers

    @lru_cache(maxsize=2)  # experts take turns at two stacks
    def read(name: str, shape: torch.Size) -> Tensor:
        if name not in readers:
            raise ConfigError(f"Transformers needs the tensor {name}, and the checkpoint has none")
        if (tensor := readers[name]()).shape != shape:
            raise ConfigError(f"Transformers needs {name} to be {list(shape)}, not {list(tensor.shape)}")
        return tensor

    stored = readers.keys() & model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(readers[name]().view_as(buffer))
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        weight = Tensor._make_wrapper_subclass(_Weight, parameter.shape, dtype=torch.float32, device=_CPU)
        weight.read = partial(read, name, parameter.shape)
        owner, _, own_name = name.rpartition(".")
        model.get_submodule(owner)._parameters[own_name] = weight
    return model


def _readers(model: Any, checkpoint: Checkpoint) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    wanted, rules = model.state_dict(), get_model_conversion_mapping(model) + further_rules(checkpoint)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    sources: dict[str, dict[str, str | None]] = {}  # for each weight, tensors and the patterns that they fit
    for stored in sorted(checkpoint.weight_map, key=dot_natural_key):
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and stored in wanted:
            name, pattern = stored, None
        sources.setdefault(name, {})[stored] = pattern

    def read(name: str) -> Tensor:
        patterns = sources[name]
        arrays = (each for each in checkpoint.tensors(tuple(patterns)) if each[0] in patterns)
        tensors = {stored: as_tensor(array) for stored, array in arrays}
        if not (first := next(iter(patterns.values()))):
            return tensors.popitem()[1]
        converter = deepcopy(next(each for each in converters if first in each.source_patterns))
        for stored, pattern in patterns.items():
            converter.add_tensor(name, stored, pattern, tensors.pop(stored))
        made = converter.convert(name, model=model, config=model.config)[name]
        tensor: Tensor = made[0] if isinstance(made, list) else made
        return tensor

    return ((name, partial(read, name)) for name in sources)


def as_tensor(array: Any) -> Tensor:
    """With no copy, since it may be a mapping of gigabytes."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
