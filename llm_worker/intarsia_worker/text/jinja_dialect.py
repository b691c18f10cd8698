"""The dialect of Jinja that chat templates are written in, with a limit on their work."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_LENGTH = 2**25  # of any text that a template makes
_ITEMS_PER_STEP = 1024  # characters or items, which are copied far faster than a loop turns

_steps_left: ContextVar[list[int]] = ContextVar("steps_left")


class TooMuchWork(Exception):
    pass


def compiled(source: str) -> tuple[Template, nodes.Template]:
    """The template for `render`, and its syntax. Raises TemplateError."""
    environment = _environment()
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
    for joined in list(tree.find_all(nodes.Concat)):
        joined.nodes = [
            nodes.Filter(part, "measured", [], [], None, None, lineno=joined.lineno) for part in joined.nodes
        ]
    tree.set_environment(environment)
    return environment.from_string(tree), tree


def render(template: Template, variables: Mapping[str, Any], max_steps: int) -> str:
    """A step is a turn of a loop, a call or a look-up. Raises TooMuchWork, or whatever the template does."""
    _steps_left.set([max_steps])
    pieces, length = [], 0
    for piece in template.generate(variables):
        pieces.append(piece)
        _check_length(length := length + len(piece))
    return "".join(pieces)


def _spend(steps: int = 1) -> None:
    (left := _steps_left.get())[0] -= steps
    if left[0] < 0:
        raise TooMuchWork


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise TooMuchWork


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend()
        yield item


def _measured(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
        _spend(len(value) // _ITEMS_PER_STEP)
    return value


def _to_json(value: Any, **options: Any) -> str:
    if isinstance(indent := options.get("indent"), int):
        _check_length(indent * _ITEMS_PER_STEP**2)
    return str(_measured(json.dumps(value, **{"ensure_ascii": False, **options})))


class _Counting(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def getitem(self, obj: Any, argument: Any) -> Any:
        _spend()  # filters such as `selectattr` loop through this
        return super().getitem(obj, argument)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend()
        return _measured(super().call(context, obj, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _check_length(len(repeated) * times)
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            _check_length(bits * _ITEMS_PER_STEP)
        return _measured(super().call_binop(context, operator, left, right))


class _GenerationTag(Extension):
    """`{% generation %}` marks the text that training learns from; here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> ImmutableSandboxedEnvironment:
    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = _Counting(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols], optimized=False
    )
    environment.filters |= {"tojson": _to_json, "counted": _counted, "measured": _measured}
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
