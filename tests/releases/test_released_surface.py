"""Every name that the last release offered is still there, unless the changelog withdraws it."""

import lzma

from tests.releases.frozen import STORED
from tests.releases.list_surface import surface

WITHDRAWN = (".needs_met = ", " /playground/api/")  # the manual says that the second may change


def test_names_signatures_errors_protos_flags_variables_routes_and_scripts_remain():
    before = set(lzma.decompress((STORED / "surface.txt.xz").read_bytes()).decode().splitlines())
    assert {
        "intarsia.Client.submit takes idempotency_key",
        "intarsia.AsyncClient.wait gives .text",
        "intarsia.ksana.KsanaPlugin.preprocess requires ['self']",
        "error QueueFull has the code queue_full",
        "proto intarsia.v1.Piece.rows = 3: 13, repeated False, oneof=None",
        "command intarsia cache prune --days is given a value",
        "variable INTARSIA_REDIS_URL",
        "route POST /v1/chat/completions",
        "file queue/scripts/enqueue.lua",
    } <= before, "the listing misses a part of the surface"
    missing = sorted(before - set(surface()))
    assert [line for line in missing if not any(part in line for part in WITHDRAWN)] == []
