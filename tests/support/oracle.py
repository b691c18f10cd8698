"""The reference that Intarsia must match: Transformers in fp32, greedy. It uses none of the project's code.

`model` is a folder or a hub id. Messages are OpenAI-like, with PIL images:
`{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "Why?"}]}`.
"""

import json
from functools import cached_property, lru_cache
from pathlib import Path

import torch
import transformers
from transformers.utils import cached_file

# model_type: the processor, and its Pillow image processor. SmolVLM's own processor needs torchvision
# for video; for images it is Idefics3's.
_PROCESSORS = {
    "idefics3": ("Idefics3Processor", "Idefics3ImageProcessorPil"),
    "smolvlm": ("Idefics3Processor", "SmolVLMImageProcessorPil"),
    "llava": ("LlavaProcessor", "CLIPImageProcessorPil"),
    "qwen2_vl": ("Qwen2VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_5": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "gemma3": ("Gemma3Processor", "Gemma3ImageProcessorPil"),
    "gemma4": ("Gemma4Processor", "Gemma4ImageProcessorPil"),
}
_PROCESSORS |= dict.fromkeys(("qwen3_vl_moe", "qwen3_5_moe"), _PROCESSORS["qwen3_vl"])


def generate(model, messages, max_tokens, detail="high"):
    """The answer's token ids, a stop token included, and the log probability of each.

    Send Intarsia the same `detail`. "low" is for Idefics3 and SmolVLM only.
    """
    return load(model).generate(messages, max_tokens, detail)


def follow(model, messages, token_ids):
    """[tokens, vocabulary]: the log probabilities before each token of an answer that is given."""
    oracle, remaining = load(model), iter(token_ids)
    inputs = oracle.inputs(messages)
    forced = {"prefix_allowed_tokens_fn": lambda *_: [next(remaining)]}
    return _logprobs(oracle.network, len(token_ids), **inputs, **forced).numpy()


def load(model):
    """An oracle that is given is returned."""
    return _load(str(model)) if isinstance(model, str | Path) else model


@lru_cache(maxsize=8)
def _load(model):
    model_type = _read(model, "config.json")["model_type"]
    if model_type == "qwen":
        from tests.support.oracle_qwen_vl import QwenVLOracle

        return QwenVLOracle(Path(model))
    return TransformersOracle(model) if model_type in _PROCESSORS else TextOracle(model)


def _read(model, name):
    path = Path(model, name) if Path(model).is_dir() else Path(cached_file(model, name))
    return json.loads(path.read_text()) if path.exists() else {}


def parts_of(message):
    content = message["content"]
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "image", "image": part["image_url"]["url"]} if part["type"] == "image_url" else part
        for part in content
    ]


def greedy(network, max_tokens, **inputs):
    best = _logprobs(network, max_tokens, **inputs).max(-1)
    return best.indices.tolist(), best.values.tolist()


def _logprobs(network, max_tokens, **inputs):
    with torch.inference_mode():
        output = network.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return torch.cat(output.logits).log_softmax(-1)


class TextOracle:
    """A message's content is a string."""

    def __init__(self, model):
        self._model = model
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    @cached_property
    def network(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self._model, dtype=torch.float32)

    def inputs(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def prompt_ids(self, messages):
        return self.inputs(messages)["input_ids"][0].tolist()

    def generate(self, messages, max_tokens, detail=None):
        return greedy(self.network, max_tokens, **self.inputs(messages))


class TransformersOracle:
    def __init__(self, model):
        self._model = model
        processor, image_processor = (
            getattr(transformers, name) for name in _PROCESSORS[_read(model, "config.json")["model_type"]]
        )

        class WithoutVideo(processor):
            def check_argument_for_proper_class(self, name, argument):
                """The video processor stays None, since it needs torchvision."""

        options = _read(model, "processor_config.json")
        options.pop("processor_class", None)
        if processor is transformers.Gemma4Processor:
            options |= {"feature_extractor": None, "video_processor": None}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.processor = WithoutVideo(
            image_processor=image_processor.from_pretrained(model),
            tokenizer=self.tokenizer,
            chat_template=_read(model, "chat_template.json")["chat_template"],
            **options,
        )

    @cached_property
    def network(self):
        network, report = transformers.AutoModelForImageTextToText.from_pretrained(
            self._model, dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"], report
        return network

    def inputs(self, messages, detail="high"):
        messages = [{"role": message["role"], "content": parts_of(message)} for message in messages]
        images = [part["image"] for turn in messages for part in turn["content"] if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        options = {"high": {}, "low": {"do_resize": False, "do_image_splitting": False}}[detail]
        if self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token):
            options["add_special_tokens"] = False  # as `apply_chat_template` does when it tokenises
        return self.processor(text=[text], images=images or None, return_tensors="pt", **options)

    def prompt_ids(self, messages, detail="high"):
        return self.inputs(messages, detail)["input_ids"][0].tolist()

    def embed(self, image):
        """[rows, width] of all the image's pieces, with any deep-stack features in further columns."""
        inputs = self.inputs([{"role": "user", "content": [{"type": "image", "image": image}]}])
        names = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
        with torch.inference_mode():
            output = self.network.model.get_image_features(**{n: inputs[n] for n in names if n in inputs})
        blocks = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.cat([torch.cat(list(pieces)) for pieces in blocks], dim=1).numpy()

    def generate(self, messages, max_tokens, detail="high"):
        return greedy(self.network, max_tokens, **self.inputs(messages, detail))
