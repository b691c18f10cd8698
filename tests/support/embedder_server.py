"""One `intarsia serve` with a chat model, two embedders and a reranker, which load on demand."""

from contextlib import contextmanager

from testbed.tiny_models import tiny_checkpoint
from tests.cli.test_several_models import serving

KINDS = {"chat": "llama", "texts": "xlm_roberta", "pictures": "siglip", "ranker": "bert_reranker"}


@contextmanager
def serving_embedders(folder):
    """It has each model's name as an attribute: `server.chat` and so on."""
    names = {kind: str(tiny_checkpoint(family)) for kind, family in KINDS.items()}
    with serving(folder, *names.values(), threads=1) as serve:
        vars(serve).update(names, base_url=str(serve.http.base_url).rstrip("/"))
        yield serve
