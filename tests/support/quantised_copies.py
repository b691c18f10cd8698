"""Quantised copies of a tiny checkpoint, with what each format's own library reads from them."""

import json
import shutil
from functools import cache

import torch
from safetensors.torch import load_file, save_file

from tests.support.oracle_qwen_vl import read_from_wheel

# Both are MIT. Neither is installed: single files are read out of them.
AUTOAWQ = ("autoawq==0.2.7.post3", "02e09d71ca961ca131ac9963a2635fe8c34eb52d6b6a104b8574056aef8f2efe")
AUTO_GPTQ = ("auto-gptq==0.7.1", "a372d81d523b8d2f98639bbca63c0c427cab0ed55b8a57bb96706b0942aa01c9")
_LINUX = ("--platform", "manylinux2014_x86_64", "--python-version", "3.11")


@cache
def _names_in(wheel, member):
    names = {"__name__": "oracle"}
    exec(read_from_wheel(wheel, member, *_LINUX), names)
    return names


def _ranges(weight, size, bits):
    groups = weight.unflatten(1, (-1, size))
    scales = (groups.amax(2) - groups.amin(2)) / (2**bits - 1)
    return scales.half().float(), (-groups.amin(2) / scales).round().clamp(1, 2**bits - 1)


def awq(weight, group_size=64):
    library = _names_in(AUTOAWQ, "awq/utils/packing_utils.py")
    scales, zeros = _ranges(weight, group_size, 4)
    levels = weight / scales.repeat_interleave(group_size, 1) + zeros.repeat_interleave(group_size, 1)

    def pack(values):
        eights = values.T.round().clamp(0, 15).long().unflatten(1, (-1, 8))[..., library["AWQ_ORDER"]]
        return (eights << torch.arange(0, 32, 4)).sum(2).int()

    parts = {"qweight": pack(levels), "qzeros": pack(zeros), "scales": scales.T.half()}
    read = library["dequantize_gemm"](parts["qweight"], parts["qzeros"], scales.T, 4, group_size).T
    assert (read - weight).abs().max() < scales.max()
    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}, parts, read


def gptq(weight, bits=4, group_size=32, desc_act=False):
    (outputs, inputs), size = weight.shape, group_size if group_size > 0 else weight.shape[1]
    order = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        if desc_act
        else torch.arange(inputs)
    )
    scales, zeros = _ranges(weight[:, order], size, bits)
    groups = (order.argsort() // size).int()
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = weight.clamp(
        -(zeros * scales)[:, groups], ((2**bits - 1 - zeros) * scales)[:, groups]
    )
    kind = _names_in(AUTO_GPTQ, "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    layer = kind(bits, group_size, inputs, outputs, bias=True)
    layer.pack(linear, scales, zeros, groups)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act}
    return config, layer.state_dict(), layer(torch.eye(inputs)).T


def fp8(weight, block=(128, 128)):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    blocks = weight.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scales = blocks.abs().amax((1, 3)) / 448
    levels = (blocks / scales[:, None, :, None]).reshape(weight.shape).to(torch.float8_e4m3fn)
    read = Fp8Dequantize(None)._dequantize_one(levels, scales, torch.float32)
    parts = {"weight": levels, "weight_scale_inv": scales, "input_scale": torch.ones(())}
    return {"quant_method": "fp8", "weight_block_size": list(block)}, parts, read


def compressed(weight, layout="pack-quantized", **options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(**options)
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    ends = (
        (weight.min(), weight.max())
        if arguments.strategy == "tensor"
        else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    )
    scale, zero = calculate_qparams(*ends, arguments)
    scheme, library = (
        QuantizationScheme(targets=["Linear"], weights=arguments),
        BaseCompressor.get_value_from_registry(layout),
    )
    parts = library.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return config, parts, library.decompress(parts, scheme)["weight"]


def quantised_copy(original, folder, quantise, **options):
    """Returns the library's reading of each matrix that it quantised, by name."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = {
        name: tensor for path in original.glob("*.safetensors") for name, tensor in load_file(path).items()
    }
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        root, _, last = name.rpartition(".")  # quantisers take a stack of experts apart
        kinds, stack = last.split("_")[:-1], tensors.pop(name)
        for index, matrix in enumerate(stack):
            for kind, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                tensors[f"{root}.{index}.{kind}_proj.weight"] = rows.clone()
    stored, expected = dict(tensors), {}
    for name in tensors:
        if ".layers." in name and "vision" not in name and name.endswith("_proj.weight"):
            config, parts, expected[name] = quantise(stored.pop(name).float(), **options)
            stored = {name.removesuffix("weight") + role: part for role, part in parts.items()} | stored
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / "model.safetensors")
    whole = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(whole | {"quantization_config": config}))
    return {name: tensor.detach().numpy() for name, tensor in expected.items()}
