"""Rewrites the parts of a parsed HTML page that Docling's reader would lose."""

import re
from typing import Any

from intarsia_pipelines.documents.blocks import TICKED, UNTICKED

_BLOCKS = re.compile(
    "^(address|article|aside|blockquote|details|div|[dou]l|fieldset|figure|footer|form|h[1-6r]|header|li|main"
    "|nav|p|pre|section|table)$"
)


def mend(soup: Any) -> None:
    for paragraph in soup.find_all("p"):  # a block ends one, as in a browser
        if block := paragraph.find(_BLOCKS, recursive=False):
            paragraph.insert_after(block, *block.next_siblings)
    for part in soup.find_all(["details", "summary"]):  # within a list's item they would run together
        part.insert_before(" ")
        part.insert_after(" ")
    for box in soup.find_all("input", type=re.compile("(?i)^(checkbox|radio)$"), hidden=False):
        box.replace_with(TICKED if box.has_attr("checked") else UNTICKED)
