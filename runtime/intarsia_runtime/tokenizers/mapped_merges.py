"""A large BPE vocabulary that opens at once, for a model that reads only short texts.

The library takes over a second to read SigLIP 2's 580,000 merges, which would be half of a search. Here it
keeps only the characters, and the merges are looked up in a mapped file. That is slower for each character.
"""

import heapq
import json
import re
from bisect import bisect_left
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer
from xxhash import xxh3_128

from intarsia_runtime.artifacts import load_artifact
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.checkpoints.vocabulary import open_tokenizer

LARGE_BYTES = 8 << 20  # of tokenizer.json
_FIRST_SYMBOL = re.compile(r".|<0x[0-9A-F]{2}>", re.DOTALL)
_OTHER_RULES = ("dropout", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
_GONE = -1


class MappedMerges:
    def __init__(self, folder: Path) -> None:
        self.unmerged = Tokenizer.from_file(str(folder / "tokenizer.json"))
        # Each pair of ids as one number, in order; and its rank with the id that it becomes.
        pairs, results = np.load(folder / "merges.npy", mmap_mode="r")
        self._pairs: memoryview = memoryview(pairs)
        self._results: memoryview = memoryview(results)

    def ids(self, encoding: Encoding) -> list[int]:
        """Of a text that `unmerged` has read."""
        words = groupby(zip(encoding.word_ids, encoding.ids, strict=True), key=lambda each: each[0])
        return [token for _, word in words for token in self._merged([token for _, token in word])]

    def _merged(self, ids: list[int]) -> list[int]:
        """The pair of the lowest rank goes first, and of equals the leftmost."""
        before, after = list(range(-1, len(ids))), list(range(1, len(ids) + 1))
        waiting: list[tuple[int, int, int, int]] = []

        def offer(at: int) -> None:
            if at >= 0 and after[at] < len(ids):
                left, right = ids[at], ids[after[at]]
                row = bisect_left(self._pairs, pair := left << 32 | right)
                if row < len(self._pairs) and self._pairs[row] == pair:
                    heapq.heappush(waiting, (self._results[row], at, left, right))

        for at in range(len(ids)):
            offer(at)
        while waiting:
            result, at, left, right = heapq.heappop(waiting)
            if ids[at] == left and after[at] < len(ids) and ids[taken := after[at]] == right:
                ids[at], ids[taken] = result & 0xFFFFFFFF, _GONE
                after[at], before[after[taken]] = after[taken], at
                offer(before[at])
                offer(at)
        return [token for token in ids if token != _GONE]


def mapped_merges(checkpoint: Checkpoint, cache_dir: Path) -> MappedMerges | None:
    """None for a vocabulary that is quick to open anyway."""
    files = [path for path in sorted(checkpoint.folder.glob("tokenizer*.json")) if path.is_file()]
    if sum(path.stat().st_size for path in files) < LARGE_BYTES:
        return None
    digests = [xxh3_128(path.read_bytes()).hexdigest() for path in files]
    depends_on, builder = {"model": checkpoint.tower_fingerprint, "files": digests}, f"{__name__}:build"
    return load_artifact(MappedMerges, cache_dir, "vocabulary", depends_on, builder, str(checkpoint.folder))[
        1
    ]


def build(folder: Path, source: str) -> None:
    """Any other kind of tokenizer stays whole, with no merges beside it."""
    tokenizer = json.loads(open_tokenizer(Path(source)).to_str())
    model, results = tokenizer["model"], {}
    if model["type"] == "BPE" and not any(map(model.get, _OTHER_RULES)):
        ids = model["vocab"]
        for rank, (left, right) in enumerate(model["merges"]):
            results[ids[left] << 32 | ids[right]] = rank << 32 | ids[left + right]
        kept = {
            text: ids[text] for text in ids if _FIRST_SYMBOL.fullmatch(text) or text == model["unk_token"]
        }
        model |= {
            "merges": [],
            "vocab": kept | {each["content"]: each["id"] for each in tokenizer["added_tokens"]},
        }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    np.save(folder / "merges.npy", np.array(sorted(results.items()), np.int64).reshape(-1, 2).T.copy())
