"""Prints, one fact a line, the public surface of whichever Intarsia it imports.

The facts are worded so that a compatible change only adds lines. Run on a release, and through `xz`,
it makes stored/surface.txt.xz.
"""

import dataclasses
import inspect
import pkgutil
import typing
from importlib import import_module
from pathlib import Path

import click

import intarsia
import intarsia.errors
import intarsia.v1
from intarsia.ksana import KsanaPlugin
from intarsia.settings import Settings
from intarsia_cli.main import intarsia as root_command
from intarsia_gateway.app import TABLES


def of_function(name, function):
    signature = inspect.signature(function)
    required = []
    for position, parameter in enumerate(signature.parameters.values()):
        if parameter.name.startswith("_"):
            continue
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [options] = typing.get_args(parameter.annotation)
            yield from (f"{name} takes {option}" for option in options.__annotations__)
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{name} takes {parameter.name}"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name} takes {parameter.name} at position {position}"
            if parameter.default is parameter.empty:
                required.append(parameter.name)
            else:
                yield f"{name} defaults {parameter.name} to {parameter.default!r}"
    yield f"{name} requires {required}"
    yield f"{name} is {'a coroutine' if inspect.iscoroutinefunction(function) else 'no coroutine'}"
    yield from of_returned(name, signature.return_annotation)


def of_returned(name, annotation):
    if dataclasses.is_dataclass(annotation):
        for field in dataclasses.fields(annotation):
            yield f"{name} gives .{field.name}"
            yield from of_returned(f"{name}.{field.name}", field.type)
        for attribute, _ in inspect.getmembers(annotation, lambda value: isinstance(value, property)):
            yield f"{name} gives .{attribute}"
    for inner in typing.get_args(annotation):
        yield from of_returned(name, inner)


def of_class(name, cls):
    yield name
    for method, function in inspect.getmembers(cls, inspect.isfunction):
        if not method.startswith("_") or method in ("__init__", "__enter__", "__aenter__"):
            yield from of_function(f"{name}.{method}", function)


def of_errors():
    for name, cls in inspect.getmembers(intarsia.errors, inspect.isclass):
        if issubclass(cls, intarsia.IntarsiaError):
            yield f"error {name} has the code {cls.code}"
            yield from (f"error {name} is a {base.__name__}" for base in cls.__mro__)
            yield from of_function(f"error {name}", cls.__init__)


def of_messages(scope, messages):
    for enum in scope.enum_types_by_name.values():
        yield from (f"proto {enum.full_name}.{value.name} = {value.number}" for value in enum.values)
    for message in messages:
        for field in message.fields:
            kind = getattr(field.message_type or field.enum_type, "full_name", field.type)
            oneof = field.containing_oneof and field.containing_oneof.name
            yield f"proto {field.full_name} = {field.number}: {kind}, repeated {field.is_repeated}, {oneof=}"
        yield from of_messages(message, message.nested_types)


def of_protos():
    for found in pkgutil.iter_modules(intarsia.v1.__path__, "intarsia.v1."):
        module = import_module(found.name)
        own = [name for name, cls in inspect.getmembers(module, inspect.isclass) if not name.startswith("_")]
        yield from (f"{found.name}.{name}" for name in own)
        if file := getattr(module, "DESCRIPTOR", None):
            yield from of_messages(file, file.message_types_by_name.values())
            for call in (call for service in file.services_by_name.values() for call in service.methods):
                types = f"{call.input_type.full_name} to {call.output_type.full_name}"
                yield f"rpc {call.full_name}: {types}, streams {call.client_streaming, call.server_streaming}"


def of_command(name, command):
    yield f"command {name} requires {[each.name for each in command.params if each.required]}"
    for position, parameter in enumerate(each for each in command.params if isinstance(each, click.Argument)):
        yield f"command {name} takes {parameter.nargs} at position {position}"
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            if isinstance(parameter, click.Option):
                yield f"command {name} {flag} is {'a switch' if parameter.is_flag else 'given a value'}"
            if parameter.multiple:
                yield f"command {name} {flag} repeats"
            yield from (f"command {name} {flag} {each}" for each in getattr(parameter.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from of_command(f"{name} {child}", command.get_command(context, child))


def surface():
    for name in intarsia.__all__:
        yield from of_class(f"intarsia.{name}", getattr(intarsia, name))
    yield from of_class("intarsia.ksana.KsanaPlugin", KsanaPlugin)
    yield from of_errors()
    yield from of_protos()
    yield from of_command("intarsia", root_command)
    prefix = Settings.model_config["env_prefix"]
    yield from (f"variable {prefix}{field.upper()}" for field in Settings.model_fields)
    for route in (route for table in TABLES for route in table.routes):
        yield from (f"route {method} {route.path}" for method in route.methods)
    package = Path(intarsia.__file__).parent
    yield from (f"file {path.relative_to(package)}" for path in package.glob("queue/scripts/*.lua"))


if __name__ == "__main__":
    print(*surface(), sep="\n")
