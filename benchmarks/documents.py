"""Runs `intarsia convert` and its peers as commands, and scores and times them. See benchmarks/README.md."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import unicodedata
from collections import Counter
from html import unescape
from itertools import pairwise
from pathlib import Path
from statistics import median

import pypdfium2

from benchmarks.page_checks import passes

PLAIN_PAGES = 200
MARGIN = 0.07  # of a page's height
_EACH_FILE = """
import sys, pathlib
{setup}
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    pathlib.Path(sys.argv[3], path.stem + ".md").write_text({markdown})
"""
# Neither uses OCR, which would need Tesseract.
PEERS = {
    "pymupdf4llm": _EACH_FILE.format(
        setup="import pymupdf4llm",
        markdown="pymupdf4llm.to_markdown(str(path), use_ocr=False, header=False, footer=False)",
    ),
    "liteparse": _EACH_FILE.format(
        setup="import liteparse\nparser = liteparse.LiteParse(ocr_enabled=False, output_format='markdown')",
        markdown="parser.parse(str(path)).text",
    ),
}


def words_of(text: str) -> Counter[str]:
    return Counter(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text)))


def shown_words(markdown: str, between: str = "") -> Counter[str]:
    """Without addresses and Intarsia's notes, and with `between` where a style begins or ends."""
    text = re.sub(r"(?m)^> \[Intarsia.*|<!--.*?-->|!\[\w*\]\(.*?\)|(?<=\])\(\w+:.*?\)|<br>", " ", markdown)
    return words_of(unescape(re.sub(r"</?(?:su[bp]|del|u|mark)>|(?<!\\)[*`]", between, text)))


def layer_words(path: Path) -> Counter[str]:
    """Those that Poppler and PDFium both read, since each misreads some.

    Each page's top margin and outermost lines are left out, as running heads, and so are words that a
    line's end breaks.
    """
    found = subprocess.run(
        ["pdftotext", "-raw", "-bbox", path, "-"], capture_output=True, text=True, check=True
    )
    kept = []
    for page in found.stdout.split("<page "):
        words = [(float(y), unescape(text)) for y, text in re.findall(r'yMax="([\d.]+)">(.*?)</word>', page)]
        heights, height = [y for y, _ in words], float([*re.findall(r'height="([\d.]+)"', page), 0][0])
        for (_, before), (y, text) in pairwise([(0, ""), *words]):
            is_inner = max(min(heights) + 3, MARGIN * height) < y < max(heights) - 3
            if is_inner and not any(each.endswith(("-", "\xad")) for each in (before, text)):
                kept.append(text[::-1] if re.search("[\u0590-\u08ff]", text) else text)  # it spells leftwards
    layer = " ".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(path))
    return words_of(" ".join(kept)) & words_of(layer)


def num_kept(wanted: Counter[str], markdown: str) -> int:
    """An exponent may count as a word, or as the end of one."""
    return (wanted & (shown_words(markdown) | shown_words(markdown, " "))).total()


def convert(command: list[str], inputs: Path, out: Path) -> float:
    """Returns its seconds, with its start."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    start = time.perf_counter()
    done = subprocess.run([*command, inputs, "--out", out], capture_output=True, text=True)
    if done.returncode not in (0, 3):  # 3: a page looped
        sys.exit(done.stderr)
    return time.perf_counter() - start


def gather(samples: Path, folder: Path) -> None:
    """A folder of inputs for each workload."""
    patterns = {
        "samples": ["documents/*.pdf"],
        "others": ["documents/more/*.pdf", "invoices/*.pdf"],
        "scans": ["scans/skew.pdf", "scans/cardinal.pdf"],
        "plain": [],
    }
    for name, globs in patterns.items():
        (folder / name).mkdir()
        for path in (path for pattern in globs for path in samples.glob(pattern)):
            shutil.copy(path, folder / name)
    source, plain = (
        pypdfium2.PdfDocument(samples / "documents/more/multi_page.pdf"),
        pypdfium2.PdfDocument.new(),
    )
    plain.import_pages(source, [number % len(source) for number in range(PLAIN_PAGES)])
    plain.save(folder / "plain" / "plain.pdf")


def scores(workload: str, samples: Path, inputs: Path, out: Path) -> list[str]:
    outputs = {path: (out / f"{path.stem}.md").read_text() for path in sorted(inputs.iterdir())}
    if workload == "scans":
        truth = words_of((samples / "scans/linn.txt").read_text())
        pages = [(path, page) for path, text in outputs.items() for page in re.split(r"\n<!-- page", text)]
        counts = [
            (path, (truth & shown_words(page)).total(), shown_words(page).total()) for path, page in pages
        ]
        return [f"{p.name}: {n / truth.total():.1%} found, {n / max(of, 1):.1%} right" for p, n, of in counts]
    found = []
    if workload == "samples":
        checks = [json.loads(line) for line in (samples / "documents/checks.jsonl").read_text().splitlines()]
        found.append(f"{sum(passes(c, outputs[inputs / c['pdf']]) for c in checks)} of {len(checks)} checks")
    for path, markdown in outputs.items() if workload != "plain" else ():
        if wanted := layer_words(path):
            kept = num_kept(wanted, markdown)
            found.append(f"{path.name}: {kept} of {wanted.total()} words, {kept / wanted.total():.1%}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="a folder with documents/, invoices/ and scans/")
    parser.add_argument("--peers", help="a Python that has pymupdf4llm and liteparse")
    parser.add_argument("--other", help="the `intarsia` of another checkout")
    parser.add_argument(
        "--only", nargs="+", default=["samples", "plain", "others", "scans"], help="workloads"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="where to keep the Markdown")
    given = parser.parse_args()
    commands = {"intarsia": [sys.executable, "-m", "intarsia_cli", "convert"]}
    commands |= {name: [given.peers, "-c", code] for name, code in PEERS.items() if given.peers}
    commands |= {"other": [given.other, "convert"]} if given.other else {}
    with tempfile.TemporaryDirectory() as name:
        gather(given.samples, folder := Path(name))
        for workload in given.only:
            inputs, out = folder / workload, (given.out or folder / "out") / workload
            num_pages = sum(len(pypdfium2.PdfDocument(path)) for path in inputs.iterdir())
            rounds = [
                {tool: convert(command, inputs, out / tool) for tool, command in commands.items()}
                for _ in range(given.rounds)
            ]
            for tool in commands:
                seconds = [each[tool] for each in rounds]
                ratio = median(each[tool] / each["intarsia"] for each in rounds)
                print(
                    f"{workload}, {tool}: {median(seconds) / num_pages:.3f} s a page, {ratio:.2f} of our "
                    f"time; rounds took {', '.join(f'{each:.1f}' for each in seconds)} s"
                )
                print(
                    *(f"  {line}" for line in scores(workload, given.samples, inputs, out / tool)),
                    sep="\n",
                    flush=True,
                )


if __name__ == "__main__":
    main()
