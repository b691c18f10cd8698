"""Puts the visible words of a PDF's pages into a prompt, beside their pictures."""

from intarsia.v1.jobs_pb2 import Job
from intarsia.v1.vision_pb2 import Layout
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.tokenizers.base import Tokenizer


def room_for_words(job: Job, family: DecoderFamily, num_free: int) -> int:
    """In tokens, of the `num_free` that the context has left. The answer keeps up to half of those.

    Token ids are the caller's own prompt, and a page model knows only the prompts that it was trained on.
    """
    texts = (part.text.strip() for message in job.chat.messages for part in message.parts)
    if not job.HasField("chat") or family.reads_only_pages or family.page_prompt in texts:
        return 0
    return num_free - min(job.sampling.max_tokens or num_free, num_free // 2)


def with_words(layout: Layout, tokenizer: Tokenizer, room: int) -> Layout:
    """Each page's are added whole or not at all, the first page's first."""
    worded, copied = Layout(), 0
    worded.CopyFrom(layout)
    del worded.token_ids[:]
    for image in worded.images:
        added = len(worded.token_ids) - copied
        for piece in image.pieces:
            piece.position += added
        if image.text and added < room:
            words = tokenizer.encode_text(f"\nThe text of this page:\n{image.text}\n\n")
            if added + len(words) <= room:
                worded.token_ids.extend([*layout.token_ids[copied : image.end], *words])
                copied = image.end
    worded.token_ids.extend(layout.token_ids[copied:])
    return worded
