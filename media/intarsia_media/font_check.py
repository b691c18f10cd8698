"""Which scripts this machine can draw in a PDF that does not embed its fonts."""

from contextlib import closing

from intarsia.settings import Settings
from intarsia_media.pdf import MissingFont, PdfProcess


def _east_asian(name: str, encoding: str, collection: str) -> str:
    system = f"/CIDSystemInfo<</Registry(Adobe)/Ordering({collection})/Supplement 1>>"
    font = f"<</Type/Font/Subtype/CIDFontType0/BaseFont/{name}{system}/FontDescriptor<</Flags 6>>>>"
    return f"<</Type/Font/Subtype/Type0/BaseFont/{name}/Encoding/{encoding}/DescendantFonts[{font}]>>"


def _arial(glyph: str) -> str:
    return f"<</Type/Font/Subtype/TrueType/BaseFont/Arial/Encoding<</Differences[65/{glyph}]>>>>"


# Debian's package, then a font and the code of one letter in it.
SCRIPTS = {
    "Chinese": ("fonts-noto-cjk", _east_asian("STSong-Light", "UniGB-UCS2-H", "GB1"), "6C49"),
    "Japanese": ("fonts-noto-cjk", _east_asian("HeiseiMin-W3", "UniJIS-UCS2-H", "Japan1"), "304B"),
    "Korean": ("fonts-noto-cjk", _east_asian("HYSMyeongJo-Medium", "UniKS-UCS2-H", "Korea1"), "D55C"),
    "Central European": ("fonts-dejavu-core", _arial("ccaron"), "41"),
    "Cyrillic": ("fonts-dejavu-core", _arial("uni0416"), "41"),
    "Greek": ("fonts-dejavu-core", _arial("beta"), "41"),
}


def missing_scripts(settings: Settings) -> dict[str, str]:
    """Each that cannot be drawn, with the package that would mend that. It blocks."""
    missing = {}
    with closing(PdfProcess(settings)) as pdf:
        pdf.open(sample_pdf())
        for page, (script, (package, _, _)) in enumerate(SCRIPTS.items(), 1):
            try:
                pdf.draw(page, (1, 1))
            except MissingFont:
                missing[script] = package
    return missing


def sample_pdf() -> bytes:
    """A page for each script. It has no table of offsets, which PDFium makes for itself."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(SCRIPTS)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(SCRIPTS)}>>"]
    for _, font, code in SCRIPTS.values():
        text = f"BT /F 24 Tf 6 10 Td <{code}> Tj ET"
        page = f"/MediaBox[0 0 36 36]/Contents {len(objects) + 2} 0 R/Resources<</Font<</F {font}>>>>"
        objects += [
            f"<</Type/Page/Parent 2 0 R{page}>>",
            f"<</Length {len(text)}>>\nstream\n{text}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer\n<</Root 1 0 R>>\n".encode()
