import socket

import jsonschema
import pytest

from intarsia.schemas.nodes import resolve, standing_alone

TEXT = {"type": "string"}
ROOT = {"$defs": {"a/b": TEXT, "a b": TEXT, "list": [TEXT], "number": 1}}


@pytest.mark.parametrize("name", ["a~1b", "a%20b", "list/0"])
def test_a_pointer_is_followed(name):
    assert resolve({"$ref": f"#/$defs/{name}"}, ROOT) is TEXT
    assert resolve({"$ref": "#"}, ROOT) is ROOT


@pytest.mark.parametrize(
    "reference",
    [1, "#name", "#/missing", "#/$defs/list/x", "#/$defs/list/1", "#/$defs/number", "#/$defs/number/x"],
)
def test_a_reference_to_no_schema_is_left_as_it_is(reference):
    assert resolve(node := {"$ref": reference}, ROOT) is node


def test_nothing_is_fetched(tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in (file.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            assert resolve(node := {"$ref": address}, ROOT) is node
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_part_that_stands_alone_keeps_its_meaning():
    components = {"names": {"type": "array", "items": {"$ref": "#/components/name"}}, "name": TEXT}
    root = {"$id": "urn:example:root", "components": components}
    validator = jsonschema.Draft202012Validator(standing_alone({"$ref": "#/components/names"}, root))
    assert validator.is_valid(["a"]) and not validator.is_valid([1])
    assert standing_alone(TEXT, root) == TEXT
