"""The items of a response's `input`, each read as a chat message."""

import mimetypes
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Tag, model_validator

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import MAX_TEXT_BYTES
from intarsia.jobs.data_url import is_data_url, parse_data_url
from intarsia.jobs.openai_messages import ImageOptions
from intarsia.jobs.openai_tools import CalledFunction
from intarsia.jobs.request_validation import Schema, by_type
from intarsia.jobs.videos import is_video
from intarsia_gateway.openai.responses.output import Json
from intarsia_gateway.openai.responses.tools import CUSTOM_KEY, AnyTool, full_name

_TEXT_TYPE = re.compile(r"text/|application/(json|xml|(x-)?yaml)\b", re.IGNORECASE)


class Text(Schema):
    type: str
    text: str
    # Present when a client sends back the output that it was given.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None

    def as_chat_part(self, text_files: Mapping[str, bytes]) -> Json:
        return {"type": "text", "text": self.text}


class Refusal(Schema):
    type: str
    refusal: str

    def as_chat_part(self, text_files: Mapping[str, bytes]) -> Json:
        return {"type": "text", "text": self.refusal}


class Attachment(ImageOptions):
    """An `input_image` or an `input_file`."""

    type: str
    image_url: str = ""
    file_url: str = ""
    file_data: str = ""
    file_id: str = Field(default="", max_length=256)
    filename: str = Field(default="", max_length=1024)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.image_url, self.file_url, self.file_data, self.file_id))) != 1:
            raise ValueError("give one of `image_url`, `file_url`, `file_data` and `file_id`")
        return self

    def as_chat_part(self, text_files: Mapping[str, bytes]) -> Json:
        """`text_files` holds those of the uploaded files that are text, by id."""
        if self.file_id in text_files:
            return _text_part(text_files[self.file_id])
        if data := self.file_data:
            url = data if is_data_url(data) else f"data:;base64,{data}"
            if is_text_file(self.filename) or _TEXT_TYPE.match(url.lstrip(), len("data:")):
                return _text_part(parse_data_url(url, MAX_TEXT_BYTES))
        options = self.model_dump(include=set(ImageOptions.model_fields), exclude_unset=True)
        if url := self.image_url or self.file_url:
            kind = "video_url" if self.file_url and is_video(url) else "image_url"
            return {"type": kind, kind: {"url": url, **options}}
        return {
            "type": "file",
            "file": {"file_data": data or None, "file_id": self.file_id or None, **options},
        }


def is_text_file(name: str) -> bool:
    return bool(_TEXT_TYPE.match(mimetypes.guess_type(name)[0] or ""))


def _text_part(data: bytes) -> Json:
    import chardet  # only here, since few gateways are ever sent a text file

    if not (encoding := chardet.detect(data, max_bytes=len(data) or 1)["encoding"]):
        raise InvalidRequest("a file is named or typed as text, but does not hold text")
    return {"type": "text", "text": data.decode(encoding, "replace")}


Part = Annotated[
    Annotated[Text, Tag("<input_text>")]
    | Annotated[Text, Tag("<output_text>")]
    | Annotated[Text, Tag("<text>")]
    | Annotated[Attachment, Tag("<input_image>")]
    | Annotated[Attachment, Tag("<input_file>")]
    | Annotated[Refusal, Tag("<refusal>")],
    *by_type("input_text", "input_image", "input_file", "output_text", "text", "refusal"),
]
Content = Annotated[
    list[Part],
    BeforeValidator(
        lambda given: [{"type": "input_text", "text": given}] if isinstance(given, str) else given
    ),
]


class _Item(Schema):
    type: str = "message"
    id: str = ""
    status: Any = None

    @property
    def parts(self) -> Content:
        return []


class MessageItem(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @property
    def parts(self) -> Content:
        return self.content

    def chat_fields(self) -> Json:
        return {"role": self.role}


class _Call(_Item):
    name: str
    namespace: str = ""
    call_id: str = ""

    def _fields_with(self, arguments: str | Json) -> Json:
        function = {"name": full_name(self.namespace, self.name), "arguments": arguments}
        is_cut_off = self.status == "incomplete"  # nobody ran it
        calls = [] if is_cut_off else [{"id": self.call_id, "function": function}]
        return {"role": "assistant", "tool_calls": calls}


class CallItem(_Call, CalledFunction):
    def chat_fields(self) -> Json:
        return self._fields_with(self.arguments)


class CustomCallItem(_Call):
    input: str = ""

    def chat_fields(self) -> Json:
        return self._fields_with({CUSTOM_KEY: self.input})


class CallOutputItem(_Item):
    call_id: str
    output: Content
    # Its call says the same.
    name: Any = None
    namespace: Any = None

    @property
    def parts(self) -> Content:
        return self.output

    def chat_fields(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id}


class ReasoningItem(_Item):
    content: list[Text] = Field(default_factory=list)
    summary: list[Text] = Field(default_factory=list)

    def chat_fields(self) -> Json:
        thoughts = "\n".join(part.text for part in self.content or self.summary)
        return {"role": "assistant", "reasoning_content": thoughts}


class ItemReference(Schema):
    """Stands for an item of a stored response."""

    type: str
    id: str


class AdditionalTools(_Item):
    """Where Codex may put its tools."""

    role: Any = None
    tools: list[AnyTool]


def _typed(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    if isinstance(item, dict) and not item.get("type"):
        is_reference = "id" in item and item.get("role") is None
        return {**item, "type": "item_reference" if is_reference else "message"}
    return item


WholeItem = MessageItem | CallItem | CustomCallItem | CallOutputItem | ReasoningItem
Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[CallItem, Tag("<function_call>")]
    | Annotated[CallOutputItem, Tag("<function_call_output>")]
    | Annotated[CustomCallItem, Tag("<custom_tool_call>")]
    | Annotated[CallOutputItem, Tag("<custom_tool_call_output>")]
    | Annotated[AdditionalTools, Tag("<additional_tools>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[ItemReference, Tag("<item_reference>")],
    *by_type(
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
        "reasoning",
        "item_reference",
    ),
    BeforeValidator(_typed),
]

_OUTPUT_ITEMS: dict[str, type[WholeItem]] = {
    "message": MessageItem,
    "function_call": CallItem,
    "custom_tool_call": CustomCallItem,
    "reasoning": ReasoningItem,
}


def as_input(output_item: Json) -> WholeItem:
    return _OUTPUT_ITEMS[output_item["type"]].model_validate(output_item)
