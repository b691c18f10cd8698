"""The blocks of a message's `content`, each read as parts of a chat message."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Tag, model_validator

from intarsia.jobs.openai_messages import ImageOptions
from intarsia.jobs.request_validation import Schema, by_type

Json = dict[str, Any]

AS_BLOCKS = BeforeValidator(lambda given: [_text(given)] if isinstance(given, str) else given)


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


class Block(Schema):
    type: str
    cache_control: Any = None  # a hint for a provider's prompt cache

    def parts(self) -> list[Json]:
        return []


class Text(Block):
    text: str
    # Present when a client sends back the block that it was given.
    citations: Any = None
    parsed_output: Any = None

    def parts(self) -> list[Json]:
        return [_text(self.text)]


class Source(Schema):
    type: Literal["base64", "url", "file", "text", "content"]
    media_type: str = ""  # a file's own bytes decide
    data: str = ""
    url: str = ""
    file_id: str = Field(default="", max_length=256)
    content: Annotated[list["Readable"], AS_BLOCKS] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        name = {"base64": "data", "text": "data", "file": "file_id"}.get(self.type, self.type)
        if name not in self.model_fields_set:
            raise ValueError(f"a source of the type `{self.type}` needs `{name}`")
        return self


class Attachment(Block, ImageOptions):
    """An `image` or a `document`."""

    source: Source
    title: str = ""
    context: str = ""

    def parts(self) -> list[Json]:
        source = self.source
        options = self.model_dump(include=set(ImageOptions.model_fields), exclude_unset=True)
        match source.type:
            case "text":
                own = [_text(source.data)]
            case "content":
                own = [part for block in source.content for part in block.parts()]
            case "url":
                own = [{"type": "image_url", "image_url": {"url": source.url, **options}}]
            case _:
                file = {"file_id": source.file_id} if source.type == "file" else {"file_data": source.data}
                own = [{"type": "file", "file": file | options}]
        return [*(_text(f"{label}\n") for label in (self.title, self.context) if label), *own]


class SearchResult(Block):
    source: str
    title: str
    content: list[Text]

    def parts(self) -> list[Json]:
        return [_text("\n".join([self.title, self.source, *(block.text for block in self.content)]))]


class ToolReference(Block):
    """What a search among deferred tools found. The model has been shown them all anyway."""

    tool_name: str

    def parts(self) -> list[Json]:
        return [_text(self.tool_name)]


_Readable = (
    Annotated[Text, Tag("<text>")]
    | Annotated[Attachment, Tag("<image>")]
    | Annotated[Attachment, Tag("<document>")]
    | Annotated[SearchResult, Tag("<search_result>")]
    | Annotated[ToolReference, Tag("<tool_reference>")]
)
_READABLE_TYPES = ("text", "image", "document", "search_result", "tool_reference")
Readable = Annotated[_Readable, *by_type(*_READABLE_TYPES)]


class Thinking(Block):
    thinking: str = ""
    signature: Any = None


class ToolUse(Block):
    id: str
    name: str
    input: Json = Field(default_factory=dict)
    caller: Any = None

    def call(self) -> Json:
        return {"id": self.id, "function": {"name": self.name, "arguments": self.input}}


class ToolResult(Block):
    tool_use_id: str
    content: Annotated[list[Readable], AS_BLOCKS] = Field(default_factory=list)
    is_error: bool = False

    def message(self) -> Json:
        parts = [part for block in self.content for part in block.parts()]
        content = [_text("Error: "), *parts] if self.is_error else parts
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


AnyBlock = Annotated[
    _Readable
    | Annotated[Thinking, Tag("<thinking>")]
    | Annotated[Thinking, Tag("<redacted_thinking>")]
    | Annotated[ToolUse, Tag("<tool_use>")]
    | Annotated[ToolResult, Tag("<tool_result>")],
    *by_type(*_READABLE_TYPES, "thinking", "redacted_thinking", "tool_use", "tool_result"),
]
