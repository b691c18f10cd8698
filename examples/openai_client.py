"""Describe an image, then extract fields from it, with the official OpenAI client.

    intarsia serve
    python examples/openai_client.py photo.jpg

OPENAI_BASE_URL and OPENAI_API_KEY name another server and its key.
"""

import base64
import os
import sys
from pathlib import Path
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Photo(BaseModel):
    subject: str = Field(max_length=40)
    setting: Literal["indoors", "outdoors"]


client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)
model = client.models.list().data[0].id
url = "data:image/jpeg;base64," + base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()


def about_the_image(question):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


for chunk in client.chat.completions.create(
    model=model, messages=about_the_image("Describe this image."), max_completion_tokens=60, stream=True
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

# The image is in the cache by now, so this request skips the encoder.
completion = client.chat.completions.parse(
    model=model,
    messages=about_the_image("Give the subject, and whether it is indoors or outdoors, as JSON."),
    response_format=Photo,
    temperature=0,
)
print(completion.choices[0].message.parsed.model_dump_json())
