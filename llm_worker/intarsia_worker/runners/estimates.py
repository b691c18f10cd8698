"""What a runner will offer, told without opening one."""

import math

from intarsia.settings import Settings
from intarsia_runtime.checkpoints.decoder_weights import weight_shapes
from intarsia_runtime.models.base import DecoderFamily
from intarsia_worker.runners.sizing import MIB, cpu_pool_bytes, divide_pool, kv_block_bytes

# No back end on a CPU has larger blocks, or pads them more.
_BLOCK_SIZE, _PADDING_BYTES = 32, 8192


def expected_max_model_len(family: DecoderFamily, settings: Settings, pool_takes_device: bool) -> int:
    """What a worker will announce. Where the KV pool is the limit, it may find room for more."""
    limit = family.decoder.max_positions
    if settings.max_model_len or pool_takes_device:
        return min(limit, settings.max_model_len or limit)
    pool_bytes = expected_pool_bytes(family, settings)
    num_blocks, _ = divide_pool(
        settings, family.decoder, pool_bytes, _block_bytes(family, settings), _BLOCK_SIZE
    )
    return min(limit, num_blocks * _BLOCK_SIZE)


def expected_pool_bytes(family: DecoderFamily, settings: Settings) -> int:
    """Of one worker on a CPU."""
    if settings.kv_cache_mb:
        return settings.kv_cache_mb * MIB
    weights = sum(map(math.prod, weight_shapes(family.decoder).values()))
    weight_bytes = weights * (4 if _is_wide(settings) else 2 if settings.precision in ("fp16", "bf16") else 1)
    return cpu_pool_bytes(settings, family.decoder, _block_bytes(family, settings), _BLOCK_SIZE, weight_bytes)


def _block_bytes(family: DecoderFamily, settings: Settings) -> int:
    spec = family.decoder.followed_by(family.draft_layers.spec) if family.draft_layers else family.decoder
    return kv_block_bytes(spec, _BLOCK_SIZE, 4 if _is_wide(settings) else 2) + _PADDING_BYTES


def _is_wide(settings: Settings) -> bool:
    on_torch_cpu = (settings.backend, settings.precision) == ("torch", "auto")
    return settings.precision == "fp32" or settings.kv_precision == "f32" or on_torch_cpu
