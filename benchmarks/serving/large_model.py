"""Writes the model of the large or the hybrid profile, with seeded random weights.

python -m benchmarks.serving.large_model SOURCE OUT [--vocabulary FOLDER]

SOURCE is a folder with a model's configuration and tokenizer. Qwen3-VL 2B or 4B, which have the same tower,
give Qwen3-VL-2B's shape. Qwen3.5 keeps its own.
"""

import argparse
import json
import shutil
from pathlib import Path

import transformers
from tokenizers import AddedToken

from testbed.tiny_models import draft_layers, parts, qwen3_5

SHAPE = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}


def copy_all_but_weights(source: Path, out: Path, vocabulary: Path | None = None) -> None:
    if not (vocabulary or (source / "tokenizer.json").exists() or (source / "vocab.json").exists()):
        raise SystemExit(f"{source} has no vocabulary: give --vocabulary, such as Qwen3-VL's folder")
    out.mkdir(parents=True)
    for path in source.glob("[!.]*"):
        if path.is_file() and ".safetensors" not in path.name:
            shutil.copyfile(path, out / path.name)
    if vocabulary or not (source / "tokenizer.json").exists():
        _write_tokenizer(vocabulary or source, out)


def write(source: Path, out: Path, shape: dict[str, int], vocabulary: Path | None = None) -> None:
    copy_all_but_weights(source, out, vocabulary)
    config = json.loads((source / "config.json").read_bytes())
    if config["model_type"] == "qwen3_5":
        weights = qwen3_5.random_weights(config, 0, [])
        parts.save_weights(out, weights | draft_layers.mtp_weights(weights, 0))
        return
    config["text_config"] |= shape | {"tie_word_embeddings": True}
    config["vision_config"]["out_hidden_size"] = shape["hidden_size"]
    config["tie_word_embeddings"] = True
    shapes = parts.shapes_of(transformers.Qwen3VLForConditionalGeneration, config)
    shapes.pop("lm_head.weight", None)
    table = next(name for name in shapes if "embed_tokens" in name)
    parts.save_json(out, config=config)
    parts.save_weights(out, parts.random_weights(shapes, 0, [], table))


def _write_tokenizer(folder: Path, out: Path) -> None:
    """A Qwen model's words, and then fillers, so that the added tokens get their own ids."""
    added = json.loads((out / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    words = json.loads((folder / "vocab.json").read_bytes())
    words |= {f"filler{token_id}": token_id for token_id in range(len(words), min(map(int, added)))}
    lines = (folder / "merges.txt").read_text(encoding="utf-8").splitlines()
    merges = [tuple(line.split(" ")) for line in lines if not line.startswith("#version")]
    tokenizer = transformers.Qwen2Tokenizer(words, merges).backend_tokenizer
    tokenizer.add_tokens([AddedToken(**added[token_id]) for token_id in sorted(added, key=int)])
    assert all(tokenizer.id_to_token(int(token_id)) == added[token_id]["content"] for token_id in added)
    tokenizer.save(str(out / "tokenizer.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--vocabulary", type=Path, help="has vocab.json and merges.txt, if SOURCE has none")
    write(**vars(parser.parse_args()), shape=SHAPE)
