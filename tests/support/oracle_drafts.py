"""What Transformers' own drafters say after any part of an answer. It uses none of the project's code."""

from types import SimpleNamespace

import torch
import transformers
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator
from transformers.modeling_layers import MtpModel


def _run_decoder(network, inputs, answer, **options):
    """Over the prompt and its answer. Returns the token ids, the text model's arguments and its result."""
    token_ids = torch.cat([inputs["input_ids"], torch.tensor([answer])], 1)
    inputs, seen = {**inputs, "input_ids": token_ids}, []
    del inputs["attention_mask"]
    if (kinds := inputs.get("mm_token_type_ids")) is not None:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(answer)))
    hook = network.get_decoder().register_forward_hook(
        lambda _, __, *both: seen.extend(both), with_kwargs=True
    )
    with hook, torch.inference_mode():
        network(**inputs, use_cache=False, **options)
    return token_ids, *seen


class MtpOracle:
    def __init__(self, network):
        text = network.config.get_text_config()
        text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
        self._network, self.drafter = network, MtpModel.from_pretrained(network).eval()

    def follow(self, inputs, answer):
        _, given, result = _run_decoder(self._network, inputs, answer)
        self._embedded, self._outputs = given["inputs_embeds"], result.last_hidden_state
        positions = given["position_ids"]
        self._positions = (
            torch.arange(self._outputs.shape[1]).expand(3, 1, -1) if positions is None else positions
        )

    @torch.inference_mode()
    def logits(self, count, draft):
        """After the first `count` tokens, and then after each of `draft`."""
        embedded, earlier = self._embedded[:, 1:count], self._outputs[:, : count - 1]
        positions, rows = self._positions[-3:, :, 1:count], []
        for token_id in [*draft, 0]:
            output = self.drafter.forward_layer(0, earlier, positions, None, inputs_embeds=embedded)[:, -1:]
            rows.append(self._network.lm_head(output)[0, 0].numpy())
            embedded = torch.cat([embedded, self.drafter.embed_tokens(torch.tensor([[token_id]]))], 1)
            earlier = torch.cat([earlier, output], 1)
            positions = torch.cat([positions, positions[..., -1:] + 1], -1)
        return rows


class AssistantOracle:
    def __init__(self, network, folder):
        self._network = network
        self.drafter, report = transformers.Gemma4AssistantForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"], report

    def follow(self, inputs, answer):
        self._token_ids, _, self._result = _run_decoder(
            self._network, inputs, answer, return_shared_kv_states=True
        )

    def logits(self, count, draft):
        """Tokens outside the best clusters all have the least logit."""
        window, rows, forced = self._network.config.text_config.sliding_window, [], iter([*draft, 0])
        # What a step of one token leaves in Transformers' cache.
        spans = {
            "full_attention": slice(count - 1),
            "sliding_attention": slice(max(0, count - 1 - window), count - 1),
        }
        keys = {
            kind: [each[:, :, span] for each in self._result.shared_kv_states[kind]]
            for kind, span in spans.items()
        }
        outputs = SimpleNamespace(
            hidden_states=[self._result.last_hidden_state[:, : count - 1]], shared_kv_states=keys
        )

        def force(module, arguments, output):
            rows.append(output.logits[0, 0].numpy().copy())
            output.logits[..., next(forced)] = torch.inf

        generator = SinglePositionMultiTokenCandidateGenerator(
            self.drafter,
            self._network.get_input_embeddings(),
            transformers.GenerationConfig(max_length=10**6),
        )
        generator.num_assistant_tokens = len(draft) + 1
        with self.drafter.register_forward_hook(force), torch.inference_mode():
            generator.get_candidates(self._token_ids[:, :count], {}, outputs, False, 0)
        return rows
