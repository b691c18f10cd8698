"""A response's tools. To the model each is a function, whose name begins with that of its namespace."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag
from pydantic_core import from_json

from intarsia.jobs.openai_tools import Function, FunctionName
from intarsia.jobs.request_validation import Schema

Json = dict[str, Any]

CUSTOM_KEY = "input"  # the one argument of the function that stands for a custom tool


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class OtherTool(Schema):
    """One that only OpenAI can run, such as `web_search`. Apps attach them unasked."""

    type: str

    def unused_fields(self) -> Iterable[str]:
        return ()  # the request names it as a whole


class Tool(Function):
    type: Literal["function"] = "function"

    def function(self) -> Function:
        return self

    def as_json(self) -> Json:
        return self.model_dump(include=set(Tool.model_fields))


class InputFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(FunctionName):
    """Its input is free text, as a patch is."""

    type: Literal["custom"]
    description: str = ""
    format: InputFormat = InputFormat()

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if self.format.definition and self.format.syntax == "lark":
            yield "format"

    def function(self) -> Function:
        text: Json = {"type": "string"}
        if (definition := self.format.definition) and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{definition.removeprefix('^')})$"
        elif definition:
            text["description"] = f"Text that follows this Lark grammar:\n{definition}"
        parameters = {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
        return Function(name=self.name, description=self.description, parameters=parameters)

    def as_json(self) -> Json:
        return self.model_dump(include=set(CustomTool.model_fields), exclude_unset=True)


def _by_kind(*known: str) -> Discriminator:
    def tag(tool: Any) -> str:
        kind = (tool.get("type") or "function") if isinstance(tool, dict) else "function"
        return f"<{kind}>" if kind in known else "<other>"

    return Discriminator(tag)


_Member = (
    Annotated[Tool, Tag("<function>")]
    | Annotated[CustomTool, Tag("<custom>")]
    | Annotated[OtherTool, Tag("<other>")]
)


class Namespace(FunctionName):
    type: Literal["namespace"]
    description: str = ""
    tools: list[Annotated[_Member, _by_kind("function", "custom")]] = Field(default_factory=list)

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        yield from other_tools(self.tools)

    def as_json(self) -> Json:
        own = self.model_dump(include={"type", "name", "description"})
        return own | {"tools": tools_json(self.tools)}


AnyTool = Annotated[
    _Member | Annotated[Namespace, Tag("<namespace>")], _by_kind("function", "custom", "namespace")
]


def other_tools(tools: Iterable[AnyTool]) -> Iterator[str]:
    return (f"tools[{at}]" for at, tool in enumerate(tools) if isinstance(tool, OtherTool))


def tools_json(tools: Iterable[AnyTool]) -> list[Json]:
    return [tool.as_json() for tool in tools if not isinstance(tool, OtherTool)]


class Offered(NamedTuple):
    place: int  # in the request's tools
    namespace: str
    own_name: str
    function: Function


def offered_functions(tools: Iterable[AnyTool]) -> Iterator[Offered]:
    for place, tool in enumerate(tools):
        if isinstance(tool, Namespace):
            for number, (_, _, name, function) in enumerate(offered_functions(tool.tools)):
                # It can be long, so only the first function repeats it.
                about = "\n".join(filter(None, ["" if number else tool.description, function.description]))
                changes = {"name": full_name(tool.name, name), "description": about}
                yield Offered(place, tool.name, name, function.model_copy(update=changes))
        elif not isinstance(tool, OtherTool):
            yield Offered(place, "", tool.name, tool.function())


def call_fields(echoed_tools: Iterable[Json]) -> dict[str, Json]:
    """The `type`, `name` and `namespace` of a call's item, by the name that the model calls."""
    fields: dict[str, Json] = {}
    for tool in echoed_tools:
        if tool["type"] == "namespace":
            for name, own in call_fields(tool["tools"]).items():
                fields.setdefault(full_name(tool["name"], name), own | {"namespace": tool["name"]})
        else:
            kind = "custom_tool_call" if tool["type"] == "custom" else "function_call"
            fields.setdefault(tool["name"], {"type": kind, "name": tool["name"]})
    return fields


def custom_input(arguments: str) -> str:
    """As far as it goes, if the call was cut."""
    found = from_json(arguments or "{}", allow_partial="trailing-strings")
    return str(found.get(CUSTOM_KEY, ""))
