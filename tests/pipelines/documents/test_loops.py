"""A loop is found soon, and a page that really repeats itself is left alone."""

import random

import pytest
from PIL import Image

from intarsia_pipelines.documents.model import doctags
from intarsia_pipelines.documents.model.doctags import Word
from intarsia_pipelines.documents.model.loops import LoopWatch
from intarsia_pipelines.documents.model.pages import Page
from intarsia_pipelines.documents.model.parsing import parse

GOOD = "<doctag><text><loc_50><loc_20><loc_450><loc_40>A first paragraph.</text>\n"
TABLE = "<otsl><loc_50><loc_50><loc_450><loc_{}><ched>Name<ched>A<ched>B<ched>C<nl>"
ROW = "<fcel>none<fcel>0.00<fcel>0.00<fcel>0.00<nl>"
EMPTY_ROW = "<ecel>" * 4 + "<nl>"


def page(layer="", is_inked=True):
    noise = random.Random(0).randbytes(100 * 100) if is_inked else b"\xff" * 100 * 100
    image = Image.frombytes("L", (100, 100), noise).convert("RGB")
    return Page(image, [Word(f"{word} ", 0, 0, 0.01, 0.01) for word in layer.split()])


def lines(text, count, step=6):
    return "".join(
        f"<text><loc_50><loc_{50 + step * n}><loc_450><loc_{55 + step * n}>{text}</text>\n"
        for n in range(count)
    )


def found_at(answer, seen):
    """How much had been written when a loop was seen, and how much of it is kept."""
    watch = LoopWatch(seen)
    return next(
        ((n, answer[: watch.end]) for n in range(0, len(answer), 7) if watch.sees_loop(answer[:n])), None
    )


@pytest.mark.parametrize(
    ("loop", "seen", "within"),
    [
        (lines(". . . . . . . .", 70), page(), 700),
        (lines("Item 1.00", 70), page("Item 1.00 " * 4), 600),
        (lines("Item 1.00", 70), page(is_inked=False), 400),
        (lines("In one place", 70, step=0), page(), 450),
        ("".join(lines(f"Part {n}", 1, 0) for n in range(9)) * 9, page(), 900),
        ("<otsl><loc_50><loc_50><loc_450><loc_300>" + "<ecel>" * 900, page(), 800),
        (TABLE.format(300) + ROW + "<fcel>0.00" * 900, page(), 350),
        (TABLE.format(300) + EMPTY_ROW * 900, page(), 1700),
        (TABLE.format(300) + ROW * 900, page("none 0.00 0.00 0.00 " * 5), 600),
        (TABLE.format(80) + "".join(f"<fcel>{n}<nl>" for n in range(900)), page(), 500),
        (
            "<text><loc_50><loc_50><loc_450><loc_300>It " + "went on and " * 900,
            page("It went on and on"),
            400,
        ),
        ("<text><loc_50><loc_50><loc_450><loc_300>Contents" + " ." * 900, page(), 600),
        ("\n" * 900, page(), 300),
        ("<text><loc_50><loc_50><loc_450><loc_300>Name" + " " * 2000, page("Name"), 1200),
    ],
    ids=range(14),
)
def test_a_loop_is_found_soon_and_what_came_before_is_kept(loop, seen, within):
    written, kept = found_at(GOOD + loop, seen)
    assert written <= len(GOOD) + within
    assert kept.startswith(GOOD) and len(kept) <= written


@pytest.mark.parametrize(
    ("answer", "layer"),
    [
        (GOOD + TABLE.format(450) + ROW * 80 + "</otsl>", "none 0.00 0.00 0.00 " * 80),
        (GOOD + TABLE.format(450) + EMPTY_ROW * 40 + "</otsl>", "Name A B C"),
        (
            GOOD + TABLE.format(450).replace("<nl>", "<ched>x" * 40 + "<nl>") + ("<fcel>0" * 44 + "<nl>") * 9,
            "0 " * 396,
        ),
        (GOOD + lines("Item 1.00", 50), "Item 1.00 " * 50),
        (GOOD + lines("Chapter" + " ." * 120 + " 7", 3), "Chapter 7"),
        ("| a | b |\n|---|---|\n" + "| 0 | 0 |\n" * 60, "a b " + "0 0 " * 60),
    ],
    ids=range(6),
)
def test_a_page_of_equal_rows_is_no_loop_with_or_without_its_text_layer(answer, layer):
    assert found_at(answer, page(layer)) is None
    assert found_at(answer, page()) is None


def test_a_lists_items_get_one_bullet():
    item = "<list_item><loc_1><loc_1><loc_9><loc_9>· Salt</list_item>"
    assert parse(f"<unordered_list>{item}</unordered_list>", (50, 50)).export_to_markdown() == "- Salt"


@pytest.mark.parametrize("seed", range(20))
def test_an_answer_cut_anywhere_keeps_its_whole_words(seed):
    rng = random.Random(seed)
    words = (f"w{n}z" for n in range(99))

    def box():
        return "".join(f"<loc_{rng.randrange(600)}>" for _ in range(4))

    def cells():
        return "".join(f"<fcel>{next(words)}" for _ in range(3)) + "<nl>"

    makers = [
        lambda: f"<text>{box()}{next(words)} < {next(words)}</text>",
        lambda: f"<paragraph>{box()}{next(words)}</paragraph>",
        lambda: f"<unordered_list><list_item>{box()}{next(words)}</list_item></unordered_list>",
        lambda: f"<otsl>{box()}{cells()}{cells()}<caption>{box()}{next(words)}</caption></otsl>",
        lambda: f"<picture>{box()}<logo><caption>{box()}{next(words)}</caption></picture>",
    ]
    whole = "<doctag>" + "\n".join(rng.choice(makers)() for _ in range(5))
    for cut in (whole[: rng.randrange(len(whole))] for _ in range(5)):
        markdown = parse(doctags.closed(cut), (50, 50)).export_to_markdown()
        assert [word for n in range(99) if (word := f"w{n}z") in cut and word not in markdown] == []
