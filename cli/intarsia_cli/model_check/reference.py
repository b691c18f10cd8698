"""Transformers' side. It shares with Intarsia only the reading of tensors from their files."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from PIL import Image
from torch.overrides import TorchFunctionMode

from intarsia.tensors import FloatArray
from intarsia.v1.fleet_pb2 import TASK_RERANK
from intarsia_cli.model_check.lazy_weights import lazy_model
from intarsia_cli.model_check.translation import config_of, preprocessing_of
from intarsia_runtime.models.base import Family, TowerFamily
from intarsia_runtime.models.embedders import EmbedderFamily, TwoTowerFamily
from intarsia_runtime.models.text_tower import Text

# By `model_type`: the image processor that needs only Pillow, and the processor that lays out an image.
# SmolVLM's own processor needs torchvision; for images it is Idefics3's.
_PROCESSORS = {
    "idefics3": ("Idefics3", "Idefics3"),
    "smolvlm": ("SmolVLM", "Idefics3"),
    "llava": ("CLIP", "Llava"),
    "qwen2_vl": ("Qwen2VL", "Qwen2VL"),
    "qwen2_5_vl": ("Qwen2VL", "Qwen2_5_VL"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("Qwen2VL", "Qwen3VL")),
    "gemma3": ("Gemma3", "Gemma3"),
    "gemma4": ("Gemma4", "Gemma4"),
    "siglip": ("Siglip", ""),
    "clip": ("CLIP", ""),
}


@dataclass(frozen=True)
class Trace:
    streams: list[FloatArray]  # [tokens, hidden_size] before each layer, and after the last
    outputs: FloatArray  # the last tokens' logits, or an embedder's states


class Noise(TorchFunctionMode):
    """Within it, each product with a matrix is off by `share` of its size, as if the matrix were rounded."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share, self._random = share, torch.Generator().manual_seed(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **kwargs or {})
        if function is not torch.nn.functional.linear:
            return out
        rows = out if len(args) < 3 or args[2] is None else out - args[2]  # a bias is not rounded
        sizes = rows.square().mean(-1, keepdim=True).sqrt()
        return out + self._share * sizes * torch.randn(out.shape, generator=self._random)


class Reference:
    def __init__(self, family: Family) -> None:
        self._family, self._folder = family, family.checkpoint.folder
        self._kind: str = family.checkpoint.config["model_type"]
        self._image_inputs: dict[str, Any] = {}

    @cached_property
    def model(self) -> Any:
        family, config = self._family, transformers.AutoConfig.for_model(**config_of(self._family.checkpoint))
        if isinstance(family, EmbedderFamily):
            task = "ForSequenceClassification" if family.task == TASK_RERANK else ""
        else:
            task = "ForImageTextToText" if family.sees_images else "ForCausalLM"
        model = lazy_model(getattr(transformers, f"AutoModel{task}"), config, family.checkpoint)
        # Nothing reads what these give, and a checkpoint may lack them.
        if hasattr(model, "pooler"):
            model.pooler = None
        if self._kind == "llava":
            model.base_model.vision_tower.post_layernorm = torch.nn.Identity()
        return model

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    @cached_property
    def _image_processor(self) -> Any:
        assert isinstance(self._family, TowerFamily)
        processor = getattr(transformers, f"{_PROCESSORS[self._kind][0]}ImageProcessorPil")
        return processor.from_dict(preprocessing_of(self._family))

    def image_token_ids(self, image: Image.Image, marker: str) -> list[int]:
        processor = getattr(transformers, f"{_PROCESSORS[self._kind][1]}Processor")
        # Those for video and sound stay None, since they need further packages.
        lenient = type(processor.__name__, (processor,), {"check_argument_for_proper_class": lambda *_: None})
        parts = dict.fromkeys(processor.get_attributes())
        parts |= {"image_processor": self._image_processor, "tokenizer": self.tokenizer}
        stored = self._family.checkpoint.read_json("processor_config.json")
        options = {name: stored[name] for name in inspect.signature(processor).parameters if name in stored}
        ids = lenient(**options | parts)(text=[marker], images=[image], add_special_tokens=False)["input_ids"]
        return list(map(int, ids[0]))

    def embed(self, image: Image.Image) -> FloatArray:
        """The rows of all its pieces, with any deep-stack features in further columns."""
        owner = self.model if isinstance(self._family, TwoTowerFamily) else self.model.base_model
        given = self._image_processor([image], return_tensors="pt")
        taken = inspect.signature(owner.get_image_features).parameters
        self._image_inputs = {name: value for name, value in given.items() if name in taken}
        output = owner.get_image_features(**self._image_inputs, return_dict=True)
        owner.get_image_features = lambda *_, **__: output  # so that `trace` does not run the tower again
        blocks = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.cat([torch.vstack(list(pieces)) for pieces in blocks], dim=1).numpy()

    def trace(self, token_ids: Sequence[int], image_rows: Sequence[int], num_outputs: int) -> Trace:
        """With the image that `embed` was given, if it has rows."""
        streams: list[FloatArray] = []

        def keep(_: Any, arguments: Any) -> None:
            streams.append(arguments[0][0].numpy().copy())

        decoder, ids = self.model.get_decoder(), torch.tensor([token_ids])
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if image_rows:
            kinds, taken = torch.zeros_like(ids), inspect.signature(self.model.forward).parameters
            kinds[0, image_rows] = 1
            inputs |= self._image_inputs
            inputs |= {name: kinds for name in ("token_type_ids", "mm_token_type_ids") if name in taken}
        with ExitStack() as hooks:
            for stage in (*decoder.layers, decoder.norm):
                hooks.enter_context(stage.register_forward_pre_hook(keep))
            if isinstance(self._family, EmbedderFamily):
                return Trace(streams, self.model(**inputs).last_hidden_state[0, -num_outputs:].numpy())
            return Trace(streams, self.model(**inputs, logits_to_keep=num_outputs).logits[0].numpy())

    def rotary_frequencies(self) -> FloatArray:
        buffers = self.model.get_decoder().named_buffers()
        own = [values for name, values in buffers if name.endswith("inv_freq") and "original" not in name]
        return torch.cat(own).numpy()

    def text_vector(self, text: Text) -> FloatArray:
        ids = torch.from_numpy(text.ids).long()[None]
        vector: FloatArray = self.model.get_text_features(ids).pooler_output[0].numpy()
        return vector

    def text_states(self, text: Text) -> FloatArray:
        states: FloatArray = self.model.base_model(**_typed(text)).last_hidden_state[0].numpy()
        return states

    def score(self, text: Text) -> float:
        return float(self.model(**_typed(text)).logits.sigmoid())


def _typed(text: Text) -> dict[str, torch.Tensor]:
    ids = torch.from_numpy(text.ids).long()[None]
    return {
        "input_ids": ids,
        "token_type_ids": (torch.arange(ids.numel()) >= text.second_type_from).long()[None],
    }
