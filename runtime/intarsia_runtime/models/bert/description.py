"""Three tables and a norm, then blocks that normalise after each sum."""

from intarsia_runtime.models.bert.facts import Bert
from intarsia_runtime.models.tower_layers import Attention, Block, Norm, TextSpec, Tokens, linear, mlp


def describe_text(family: Bert) -> TextSpec:
    config, tables = family.config, f"{family.prefix}embeddings"
    width, eps = config["hidden_size"], config["layer_norm_eps"]

    def block(name: str) -> Block:
        parts = ("self.query", "self.key", "self.value", "output.dense")
        query, key, value, out = (linear(f"{name}.attention.{part}", width, width) for part in parts)
        inner, activation = config["intermediate_size"], config["hidden_act"]
        return Block(
            Norm(f"{name}.attention.output.LayerNorm", width, eps),
            Attention(query, key, value, out, config["num_attention_heads"]),
            Norm(f"{name}.output.LayerNorm", width, eps),
            mlp(f"{name}.intermediate.dense", f"{name}.output.dense", width, inner, activation),
            norms_after=True,
        )

    tokens = Tokens(
        width,
        f"{tables}.word_embeddings.weight",
        config["vocab_size"],
        f"{tables}.position_embeddings.weight",
        config["max_position_embeddings"],
        family.first_position,
        f"{tables}.token_type_embeddings.weight",
        config["type_vocab_size"],
    )
    blocks = (block(f"{family.prefix}encoder.layer.{index}") for index in range(config["num_hidden_layers"]))
    return TextSpec(tokens, (Norm(f"{tables}.LayerNorm", width, eps), *blocks))
