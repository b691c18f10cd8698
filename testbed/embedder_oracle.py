"""Embedders and rerankers in Transformers, in fp32 and one input at a time."""

import functools
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file


class Oracle:
    def __init__(self, folder):
        self.folder = Path(folder)
        config = self._read("config.json")
        self.kind = config["model_type"]
        is_reranker = "Classification" in str(config.get("architectures"))
        loader = transformers.AutoModelForSequenceClassification if is_reranker else transformers.AutoModel
        self.model = loader.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)

    @functools.cached_property
    def tokenizer(self):
        return transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)

    @functools.cached_property
    def processor(self):
        name = "SiglipImageProcessorPil" if self.kind == "siglip" else "CLIPImageProcessorPil"
        return getattr(transformers, name).from_pretrained(self.folder)

    @torch.no_grad()
    def images(self, images):
        pixels = (self.processor(image.convert("RGB"), return_tensors="pt") for image in images)
        return unit([self.model.get_image_features(**each).pooler_output[0] for each in pixels])

    @torch.no_grad()
    def texts(self, texts, prompt=""):
        return unit([self._text(text, prompt) for text in texts])

    @torch.no_grad()
    def scores(self, query, documents):
        options = {"truncation": True, "return_token_type_ids": True, "return_tensors": "pt"}
        pairs = (self.tokenizer([query], [each], **options) for each in documents)
        return np.array([self.model(**pair).logits.sigmoid().item() for pair in pairs])

    def _text(self, text, prompt):
        encode = functools.partial(self.tokenizer, truncation=True, return_tensors="pt")
        if self.kind == "siglip":
            ids = encode(text.lower(), padding="max_length", max_length=64)["input_ids"]
            return self.model.get_text_features(ids).pooler_output[0]
        if self.kind == "clip":
            return self.model.get_text_features(encode(text, max_length=77)["input_ids"]).pooler_output[0]
        length = self._read("sentence_bert_config.json").get("max_seq_length")
        states = self.model(encode(prompt + text, max_length=length)["input_ids"]).last_hidden_state[0]
        pooling = self._read("1_Pooling/config.json")
        if prompt and not pooling.get("include_prompt", True):
            states = states[len(self.tokenizer(prompt)["input_ids"]) - 1 :]
        if pooling.get("pooling_mode_lasttoken"):
            return states[-1]
        pooled = states[0] if pooling.get("pooling_mode_cls_token") else states.mean(0)
        if (path := self.folder / "2_Dense/model.safetensors").exists():
            dense = load_file(path)
            return torch.tanh(dense["linear.weight"].float() @ pooled + dense["linear.bias"])
        return pooled

    def _read(self, name):
        return json.loads((self.folder / name).read_text()) if (self.folder / name).exists() else {}


load = functools.lru_cache(maxsize=8)(Oracle)


def unit(rows):
    rows = np.array([np.asarray(row) for row in rows], np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def cosines(ours, theirs):
    return (unit(ours) * unit(theirs)).sum(axis=1)
