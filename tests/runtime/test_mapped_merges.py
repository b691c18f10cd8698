import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from intarsia_runtime.tokenizers.mapped_merges import MappedMerges, build

PARTS = ["a", "a", "a", "b", "ab", " ", "  ", "é", "犬", "\n", "<b>"]


@pytest.mark.parametrize("kind", ["as Gemma's", "bytes", "with a suffix"])
def test_the_ids_are_those_of_the_whole_tokenizer(tmp_path, kind):
    chance = random.Random(0)

    def texts(parts):
        return ["".join(chance.choices(parts, k=chance.randrange(40))) for _ in range(300)]

    suffix = {"end_of_word_suffix": "</w>"} if kind == "with a suffix" else {}
    whole = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True, **suffix))
    if kind == "as Gemma's":
        whole.normalizer = normalizers.Replace(" ", "▁")
    else:
        whole.pre_tokenizer = pre_tokenizers.ByteLevel()
    specials = ["<unk>", "<0xC3>", "<0xBC>"]
    whole.train_from_iterator(
        texts(PARTS), trainers.BpeTrainer(vocab_size=300, special_tokens=specials, **suffix)
    )
    whole.add_tokens(["<b>"])
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text('{"model_type": "siglip"}')
    whole.save(str(source / "tokenizer.json"))
    build(tmp_path, str(source))
    merges = MappedMerges(tmp_path)
    assert (merges.unmerged.get_vocab_size() < 50) == (not suffix)
    for text in texts([*PARTS, "ü", "猫"]):
        assert merges.ids(merges.unmerged.encode(text)) == whole.encode(text).ids
