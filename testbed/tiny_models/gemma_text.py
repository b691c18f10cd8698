"""Gemma 3 and 4 with no tower, as the 1B model and many fine-tunes are published."""

import json

from safetensors.torch import load_file

from testbed.tiny_models import gemma, parts


def write(folder, family, seed, text, vision):
    gemma.write(folder, family.removesuffix("_text"), seed, text, vision)
    whole, weights = json.loads((folder / "config.json").read_text()), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for root in ("language_model.model.", "model.language_model."):
            if name.startswith(root):
                weights["model." + name.removeprefix(root)] = tensor.clone()
    parts.save_weights(folder, weights)
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    as_parts = "([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content)"
    (folder / "chat_template.jinja").write_text(template.replace("turn.content", as_parts))
    for name in ("chat_template", "preprocessor_config", "processor_config"):
        (folder / f"{name}.json").unlink()
    architecture = whole["architectures"][0].replace("ForConditionalGeneration", "ForCausalLM")
    parts.save_json(folder, config=whole["text_config"] | {"architectures": [architecture]})
