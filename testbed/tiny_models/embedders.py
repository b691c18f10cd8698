"""SigLIP, CLIP, and BERT and XLM-RoBERTa as embedders and as rerankers.

`bert` is mean-pooled. `xlm_roberta` has what that leaves out: prompts, a prompt that is not pooled, a dense
layer, a Unigram vocabulary, and widths that are not whole groups.
"""

import string

import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from testbed.tiny_models import parts

_TOWER = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _TOWER | {"vocab_size": parts.VOCAB_SIZE}
_RAGGED = {"hidden_size": 144, "intermediate_size": 200, "num_attention_heads": 2, "type_vocab_size": 1}
_CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
_WORDS = ("the", "a", "dog", "cat", "on", "beach", "photo", "of", "query", "passage")
MAX_TOKENS = 160


def write(folder, family, seed, text, vision):
    if family in ("siglip", "clip"):
        config = _two_towers(folder, family, text, vision)
    else:
        config = _text_only(folder, family, seed, text)
    parts.save_json(folder, config=config)
    shapes = parts.shapes_of(getattr(transformers, config["architectures"][0]), config)
    shapes = {name: shape or (1,) for name, shape in shapes.items()}
    weights = parts.random_weights(shapes, seed, [], None)
    if family == "clip":
        weights["logit_scale"] = weights["logit_scale"][0]
    for name in weights:  # or words would hardly matter beside positions
        if name.endswith(("word_embeddings.weight", "token_embedding.weight")):
            weights[name] *= 8
    parts.save_weights(folder, weights)


def _two_towers(folder, family, text, vision):
    tokenizer = parts.byte_level_tokenizer(["<pad>", "<bos>", "<eos>"])
    template = "$A <eos>" if family == "siglip" else "<bos> $A <eos>"
    _frame(tokenizer, template, f"{template} $B:1 <eos>:1", "<bos>", "<eos>")
    _save(folder, tokenizer, pad_token="<pad>", eos_token="<eos>")
    ids = {f"{name}_token_id": tokenizer.token_to_id(f"<{name}>") for name in ("pad", "bos", "eos")}
    if family == "siglip":
        processor = {"size": {"height": 64, "width": 64}, "resample": 2, "image_mean": [0.5] * 3}
        processor |= {"image_std": [0.5] * 3, "image_processor_type": "SiglipImageProcessor"}
    else:
        processor = {"size": 64, "crop_size": 64, "image_processor_type": "CLIPImageProcessor"}
    parts.save_json(folder, preprocessor_config=processor)
    return {
        "architectures": ["SiglipModel" if family == "siglip" else "CLIPModel"],
        "model_type": family,
        "projection_dim": 96,
        "text_config": _TEXT | ids | text,
        "vision_config": _TOWER | {"image_size": 64, "patch_size": 8} | vision,
    }


def _text_only(folder, family, seed, text):
    kind = family.removesuffix("_reranker")
    config = {"model_type": kind.replace("_", "-"), **_TEXT, "max_position_embeddings": 200}
    config |= (_RAGGED if kind == "xlm_roberta" else {}) | text
    (_word_pieces if kind == "bert" else _unigrams)(folder)
    name = "Bert" if kind == "bert" else "XLMRoberta"
    if kind != family:
        return config | {"architectures": [f"{name}ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    modules = ["Transformer", "Pooling", *(["Dense"] if kind == "xlm_roberta" else []), "Normalize"]
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{each}" if i else "",
            "type": f"sentence_transformers.models.{each}",
        }
        for i, each in enumerate(modules)
    ]
    parts.save_json(folder, modules=listed, sentence_bert_config={"max_seq_length": MAX_TOKENS})
    width = config["hidden_size"]
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
    parts.save_json(folder / "1_Pooling", config=pooling | {"include_prompt": kind == "bert"})
    if kind == "xlm_roberta":
        prompts = {"query": "query: ", "passage": "passage: "}
        parts.save_json(folder, config_sentence_transformers={"prompts": prompts})
        (folder / "2_Dense").mkdir()
        dense = {"in_features": width, "out_features": 80, "bias": True}
        parts.save_json(
            folder / "2_Dense", config=dense | {"activation_function": "torch.nn.modules.activation.Tanh"}
        )
        shapes = {"linear.weight": (80, width), "linear.bias": (80,)}
        parts.save_weights(folder / "2_Dense", parts.random_weights(shapes, seed, [], None))
    return config | {"architectures": [f"{name}Model"]}


def _word_pieces(folder):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = dict.fromkeys([*specials, *_CHARACTERS, *(f"##{each}" for each in _CHARACTERS), *_WORDS])
    tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    tokenizer.add_special_tokens(specials)
    _frame(tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", "[CLS]", "[SEP]")
    tokenizer.enable_truncation(16)  # published files have such limits, which Transformers ignores
    names = ["input_ids", "token_type_ids", "attention_mask"]
    _save(
        folder, tokenizer, pad_token="[PAD]", unk_token="[UNK]", model_max_length=180, model_input_names=names
    )


def _unigrams(folder):
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(each, 0.0) for each in specials] + [(each, -9.0) for each in f"▁{_CHARACTERS}"]
    tokenizer = Tokenizer(models.Unigram(pieces + [(f"▁{word}", -5.0) for word in _WORDS], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(specials)
    _frame(tokenizer, "<s> $A </s>", "<s> $A </s> </s> $B </s>", "<s>", "</s>")
    _save(folder, tokenizer, pad_token="<pad>", unk_token="<unk>", model_max_length=180)


def _frame(tokenizer, single, pair, *specials):
    ids = [(each, tokenizer.token_to_id(each)) for each in specials]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)


def _save(folder, tokenizer, **options):
    tokenizer.save(str(folder / "tokenizer.json"))
    parts.save_json(folder, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast", **options})
