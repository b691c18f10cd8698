"""Questions about images, put to a stack's gateway with OpenAI's own client."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai
import pytest
from PIL import Image

from intarsia.settings import Settings
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from tests.media.samples import data_url, save
from tests.support import oracle

QUESTION = "Which colour is on top, and what else is there to see in it?"
MAX_TOKENS = 4


@dataclass
class Answer:
    """Equal to another if tokens and log probabilities agree, up to fp32 rounding."""

    tokens: list[bytes]
    logprobs: list[float]
    prompt_tokens: int
    cached_tokens: int = 0

    def __eq__(self, other):
        same_tokens = (self.tokens, self.prompt_tokens) == (other.tokens, other.prompt_tokens)
        return same_tokens and self.logprobs == pytest.approx(other.logprobs, abs=2e-3)


class Chat:
    def __init__(self, stack):
        self.model = stack.model
        self._tokenizer = load_tokenizer(load_family(Settings(model=self.model)))
        self.client = openai.OpenAI(
            base_url=f"{stack.base_url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def ask(self, *images, before="", detail="high"):
        """Each image is a URL, a file's bytes, a Pillow image or a ready content part."""
        reply = self.client.chat.completions.create(
            model=self.model,
            messages=_messages(before, [_part(image, detail) for image in images]),
            max_tokens=MAX_TOKENS,
            temperature=0,
            logprobs=True,
        )
        chosen, usage = reply.choices[0].logprobs.content, reply.usage
        assert len(chosen) == MAX_TOKENS
        tokens, logprobs = [bytes(c.bytes or ()) for c in chosen], [c.logprob for c in chosen]
        return Answer(tokens, logprobs, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)

    def ask_at_once(self, images, **options):
        with ThreadPoolExecutor(len(images)) as threads:
            return list(threads.map(lambda image: self.ask(image, **options), images))

    def refusal(self, *images, **options):
        """The message of the 400 that the request must get."""
        with pytest.raises(openai.BadRequestError) as raised:
            self.ask(*images, **options)
        assert raised.value.code == "bad_image"
        return raised.value.body["message"]

    def reference(self, *images, before="", detail="high"):
        """Transformers' answer about Pillow images. It shares no cache or batch with the stack."""
        messages = _messages(before, [{"type": "image", "image": image} for image in images])
        token_ids, logprobs = oracle.generate(self.model, messages, MAX_TOKENS, detail)
        prompt_ids = oracle.load(self.model).prompt_ids(messages, detail)
        return Answer([self._tokenizer.token_bytes(token) for token in token_ids], logprobs, len(prompt_ids))

    def first_image_position(self, image, before, detail):
        model = oracle.load(self.model)
        prompt_ids = model.prompt_ids(_messages(before, [{"type": "image", "image": image}]), detail)
        return prompt_ids.index(model.tokenizer.convert_tokens_to_ids("<image>"))


def _messages(before, image_parts):
    opening = [{"type": "text", "text": before}] if before else []
    return [{"role": "user", "content": [*opening, *image_parts, {"type": "text", "text": QUESTION}]}]


def _part(image, detail):
    if isinstance(image, dict):
        return image
    if isinstance(image, Image.Image):
        image = save(image)
    url = data_url(image) if isinstance(image, bytes) else image
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
