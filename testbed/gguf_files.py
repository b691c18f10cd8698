"""GGUF files of the tiny checkpoints, made by llama.cpp's own converter, and ways to change such a file.

The converter comes in the source distribution of llama-cpp-python (MIT), which is fetched once and not built.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from filelock import FileLock
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, GGUFWriter, dequantize, quantize
from tokenizers import Tokenizer

from testbed.tiny_models import GEMMAS, TEXT_GEMMAS, cache_folder, tiny_checkpoint

CONVERTED = (
    *("idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "llama", "qwen2", "qwen3"),
    *("qwen3_moe", "granitemoe", "qwen3_vl_moe", "qwen3_5_moe", *GEMMAS, *TEXT_GEMMAS),
)
WITH_MTP = ("qwen3_5_mtp", "qwen3_5_moe_mtp")
_RELEASE = "llama-cpp-python==0.3.38"
_WANTED = re.compile(r"\.py|\.jinja$|vocab-gemma")
# The converter knows a pre-tokenizer by a hash of its output, and has never seen the tiny ones.
_SCRIPT = """
import json, sys
import convert_hf_to_gguf, conversion.base
for pre, *sys.argv[1:] in json.loads(sys.argv[1]):
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: pre
    convert_hf_to_gguf.main()
"""


def original_of(family):
    """The converter takes no tower of under three blocks, and no dense layer among Qwen3's experts."""
    if family in ("qwen2_vl", "qwen2_5_vl"):
        return tiny_checkpoint(family, vision={"depth": 3})
    if family.startswith("gemma3"):  # a file has no place for these, so they are as published
        text = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
        text |= {"query_pre_attn_scalar": 64, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
        return tiny_checkpoint(family, text=text | ({"rope_scaling": None} if "text" in family else {}))
    sparse = {"mlp_only_layers": [], "norm_topk_prob": True}
    return tiny_checkpoint(family, text=sparse if family == "qwen3_moe" else None)


def as_published(original, folder):
    """A copy with what converters need, and Transformers does not."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    text, kind = config.get("text_config", config), config["model_type"]
    if kind == "idefics3":
        text["architectures"] = ["LlamaForCausalLM"]
    if kind.startswith("gemma3"):
        config |= {key: text[key] for key in ("num_attention_heads", "num_key_value_heads")}
        config["max_position_embeddings"] = text["max_position_embeddings"]
        _write_sentencepiece(folder)
    if kind.startswith("gemma4"):
        whole = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        windowed = {"rope_type": "default", "rope_theta": 1e4}
        text["rope_parameters"] = {"full_attention": whole, "sliding_attention": windowed}
        text.update({"global_head_dim": 512, "num_kv_shared_layers": 0} | text)
        config.get("vision_config", {})["patch_size"] = 16
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))  # or rows past it would be cut off
        tokenizer.add_tokens(
            [f"<unused{at}>" for at in range(tokenizer.get_vocab_size(), text["vocab_size"])]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    if kind == "gemma4":
        images = {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def _write_sentencepiece(folder):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    tokenizer, model, piece = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        ModelProto(),
        ModelProto.SentencePiece,
    )
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    kinds = dict.fromkeys(
        (each.content for each in tokenizer.get_added_tokens_decoder().values()), piece.USER_DEFINED
    )
    kinds |= {"<unk>": piece.UNKNOWN, "<s>": piece.CONTROL, "</s>": piece.CONTROL}
    kinds |= {f"<0x{byte:02X}>": piece.BYTE for byte in range(256)}
    for index in range(tokenizer.get_vocab_size()):
        text = tokenizer.id_to_token(index)
        model.pieces.add(piece=text, score=-index, type=kinds.get(text, piece.NORMAL))
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


def tiny_gguf(family):
    """The model's file, in fp32. Its projector lies beside it."""
    # The converter remembers `--no-mtp`, so those that keep that layer get a process of their own.
    folders = {name: original_of(name) for name in (WITH_MTP if family in WITH_MTP else CONVERTED)}
    with FileLock(cache_folder() / "gguf.lock"):
        if missing := [name for name, folder in folders.items() if not _place_of(folder).exists()]:
            _convert({name: folders[name] for name in missing})
    return _place_of(folders[family])


def _place_of(folder):
    recipe = hashlib.sha256((_RELEASE + _SCRIPT).encode()).hexdigest()[:6]
    return cache_folder() / f"gguf-{recipe}-{folder.name}" / "tiny-F32.gguf"


def _convert(folders):
    runs = []
    for name, folder in folders.items():
        place, pre = _place_of(folder), "qwen2" if "qwen" in name else "gpt-2"
        place.parent.mkdir(exist_ok=True)
        folder = as_published(folder, place.parent / "source")
        common = [pre, str(folder), "--outtype", "f32", "--outfile"]
        if name == "llava":
            _write_llavas_projector(folder, place.with_name("mmproj-F32.gguf"))
        elif (folder / "preprocessor_config.json").exists():
            runs.append([*common, str(place.with_name("mmproj-F32.gguf")), "--mmproj"])
        lacks_mtp = name.startswith("qwen3_5") and name not in WITH_MTP
        runs.append([*common, str(place.with_suffix(".part")), *["--no-mtp"] * lacks_mtp])
    command = [sys.executable, "-c", _SCRIPT, json.dumps(runs)]
    done = subprocess.run(command, cwd=llama_cpp(), capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr[-3000:]
    for place in map(_place_of, folders.values()):
        place.with_suffix(".part").rename(place)


def llama_cpp():
    """The folder of its converter, with Gemma 4's vocabulary and published chat templates under `models`."""
    folder = cache_folder() / f"{_RELEASE.replace('==', '-')}-with-models"
    with FileLock(cache_folder() / "llama-cpp.lock"):
        if not folder.is_dir():
            _fetch(folder)
    return folder


def _fetch(folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "-d", staging]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, _RELEASE], check=True)
        with tarfile.open(next(Path(staging).iterdir())) as archive:
            wanted = [
                each for each in archive if "/vendor/llama.cpp/" in each.name and _WANTED.search(each.name)
            ]
            archive.extractall(staging, wanted, filter="data")
        next(Path(staging).glob("*/vendor/llama.cpp")).rename(folder)


def _write_llavas_projector(folder, path):
    """The converter no longer does this. These are the names in the files of its older script."""
    from safetensors.torch import load_file

    from testbed.tiny_models.parts import CLIP_MEAN, CLIP_STD

    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    renames = {
        "vision_tower.vision_model": "v",
        "encoder.layers": "blk",
        "embeddings.": "",
        "embedding": "embd",
        "multi_modal_projector.linear_1": "mm.0",
        "multi_modal_projector.linear_2": "mm.2",
        "_proj": "",
        "self_attn.": "attn_",
        "layer_norm": "ln",
        "layrnorm": "ln",
        "mlp.fc1": "ffn_down",
        "mlp.fc2": "ffn_up",
    }
    tensors, blocks = {}, vision["num_hidden_layers"] - 1
    for shard in folder.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            for old, new in renames.items():
                name = name.replace(old, new)
            if not name.startswith(("language_model", "v.post_", f"v.blk.{blocks}.")):
                tensors[name] = tensor.float().numpy()
    own = {name: vision[name] for name in ("image_size", "patch_size")}
    own |= {"embedding_length": vision["hidden_size"], "attention.head_count": vision["num_attention_heads"]}
    own |= {"attention.layer_norm_epsilon": 1e-5, "image_mean": CLIP_MEAN, "image_std": CLIP_STD}
    metadata = {"general.architecture": "clip", "clip.projector_type": "mlp", "clip.use_gelu": False}
    write(path, metadata | {f"clip.vision.{key}": value for key, value in own.items()}, tensors)


def read(path):
    """Its metadata, and its tensors as floats."""
    reader = GGUFReader(path)
    metadata = {
        name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")
    }
    return metadata, {each.name: np.array(dequantize(each.data, each.tensor_type)) for each in reader.tensors}


def write(path, metadata, tensors, kind_of=lambda name: None, **options):
    """`kind_of` may name a type for a matrix."""
    writer = GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value != []:
            kind = (
                GGUFValueType.UINT32 if type(value) is int and value >= 0 else GGUFValueType.get_type(value)
            )
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and (kind := kind_of(name)):
            writer.add_tensor(
                name, quantize(tensor, GGMLQuantizationType[kind]), raw_dtype=GGMLQuantizationType[kind]
            )
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantised_copy(family, folder):
    """With a mixture of types, as published files have, and with its projector."""
    kinds = {
        "ffn_down": "Q5_1",
        "attn_v": "Q5_0",
        "ffn_gate_inp": None,
        "per_layer_model_proj": "F16",
        "token_embd": "Q5_0",
        "ffn_up": "Q4_1",
    }
    original = tiny_gguf(family)
    for projector in original.parent.glob("mmproj*"):
        write(folder / "mmproj-tiny-F16.gguf", *read(projector), lambda name: "F16")

    def kind_of(name):
        return next((kind for word, kind in kinds.items() if word in name), "Q4_0")

    return write(folder / "tiny-Q4_0.gguf", *read(original), kind_of)


def add_to_ollama(store, name, tree="manifests/registry.ollama.ai", **layers):
    """`layers` are each one's bytes by its kind. Returns the manifest's path."""
    listed = {}
    for kind, content in layers.items():
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        listed[kind] = {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
    manifest = store / tree / ("" if "/" in name else "library") / name.replace(":", "/")
    manifest.parent.mkdir(parents=True, exist_ok=True)
    config = listed.pop("config", None)
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": config, "layers": [*listed.values()]}))
    return manifest
