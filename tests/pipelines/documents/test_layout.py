"""Blocks from words that the tests place."""

import random
from collections import Counter

import pytest

from intarsia_media.words import Box, Fill, PageWords, Word
from intarsia_pipelines.documents import copying
from intarsia_pipelines.documents.copying import NO_LAYOUT, copy_page
from intarsia_pipelines.documents.layout.page import lay_out
from intarsia_pipelines.documents.output.sheets import Binder, Outline, sheet_of

PROSE = "the ships came in with timber and grain from many ports"


def page_of(*runs, **more):
    """A run is its text, its left edge, its baseline, and any fields of its words. A letter is half an em."""
    words = []
    for line, (text, x, y, *rest) in enumerate(runs):
        traits = {"size": 10} | (rest[0] if rest else {})
        for each in text.split():
            right = x + len(each) * traits["size"] / 2
            words.append(Word(each, Box(x, y - traits["size"], right, y + 2), y, line=line, **traits))
            x = right + 3
    return PageWords(1, 600, 800, "sound", words, **more)


def prose(top, count=10):
    return [(PROSE, 50, top + 12 * n) for n in range(count)]


def bound(*pages):
    outline, readings = Outline(), dict(enumerate(map(copy_page, pages), 1))
    for number, reading in readings.items():
        outline.add(number, reading)
    binder = Binder(outline)
    sheets = [each for n, reading in readings.items() for each in binder.add(sheet_of(n, reading))]
    return [[b.text for b in s.blocks if b.kind not in ("head", "foot")] for s in sheets + binder.finish()]


@pytest.mark.parametrize("seed", range(150))
def test_words_strewn_anywhere_all_come_through_once(seed):
    rng = random.Random(seed)
    texts = [
        "12",
        "3.50",
        "Total",
        "ship-",
        "•",
        "1.",
        "(2)",
        "=",
        "$",
        "∑",
        "x",
        "*",
        "שלום",
        "日本",
        "{",
        PROSE,
    ]
    xs, ys = (
        rng.sample(range(0, 600, 10), rng.randint(1, 6)),
        rng.sample(range(0, 800, 6), rng.randint(1, 40)),
    )

    def box():
        x, y = rng.choice(xs) - 4, rng.choice(ys) + 3
        return Box(x, y, x + rng.choice([0, 5, 200, 500]), y + rng.choice([0, 0.5, 9, 200]))

    def traits():
        flags = dict.fromkeys(rng.sample(["bold", "monospace", "italic"], rng.choice([0, 0, 1])), True)
        return {"size": rng.choice([10, 10, 10, 7, 24, 0]), "angle": rng.choice([0] * 20 + [270]), **flags}

    places = [(x, y) for y in sorted(ys) for x in sorted(xs) if rng.random() < 0.8]
    page = page_of(
        *((rng.choice(texts), x, y, traits()) for x, y in places),
        rules=[box() for _ in range(rng.choice([0, 30]))],
        fills=[Fill(box(), 0xEEEEEE) for _ in range(rng.choice([0, 5]))],
        pictures=[box() for _ in range(rng.choice([0, 2]))],
    )
    blocks = lay_out(page)
    written = "".join(block.marker + "".join(span.text for span in block.all_spans()) for block in blocks)
    assert all(written.count(word) == page.text.count(word) for word in ("Total", "timber", "שלום"))
    assert copy_page(page).doubt != NO_LAYOUT


@pytest.mark.parametrize(
    "spoil", [lambda blocks: blocks[1:], lambda blocks: blocks * 2, lambda blocks: blocks[9]]
)
def test_a_layout_that_loses_or_repeats_words_or_fails_gives_way_to_the_lines(monkeypatch, spoil):
    page, blocks = page_of(("First part", 50, 200), ("Second part", 50, 300)), copying.Layout.blocks
    monkeypatch.setattr(copying.Layout, "blocks", lambda layout: spoil(blocks(layout)))
    reading = copy_page(page)
    assert (reading.doubts, reading.blocks[0].text) == ([NO_LAYOUT], "First part\nSecond part")


def test_a_hyphen_is_dropped_only_where_it_breaks_a_word_even_over_pages():
    lines = [f"{PROSE} har-", f"bour {PROSE} well-", f"known {PROSE} ves-"]
    first = page_of(*((line, 50, 300 + 12 * n) for n, line in enumerate(lines)))
    [[before], [after]] = bound(first, page_of((f"sels {PROSE}", 50, 300)))
    assert (before, after) == (f"{PROSE} harbour {PROSE} well-known {PROSE} vessels", PROSE)


def test_a_last_line_that_ends_in_a_number_is_no_running_foot_unless_it_repeats():
    ending = page_of(*prose(600), ("Crates left", 50, 760), ("45", 500, 760))
    assert "Crates left\n45" in bound(page_of(*prose(600)), ending, page_of(*prose(600)))[1]
    assert all(len(texts) == 1 for texts in bound(ending, ending, ending))


def test_a_watermark_is_given_once():
    page = page_of(*prose(300), ("VOID", 200, 500, {"size": 80, "angle": 320}))
    assert ["VOID" in texts for texts in bound(page, page, page, page)] == [True, False, False, False]


def test_two_columns_of_contents_are_read_one_after_the_other():
    def entries(x, top, step, first):
        for n in range(12):
            yield from [
                (f"How to moor boat {first + n}", x, top + step * n),
                (str(n + 1), x + 200, top + step * n),
            ]

    left, right = lay_out(page_of(*entries(50, 200, 14, 100), *entries(300, 200, 17, 200)))
    assert (left.rows()[11], right.rows()[0]) == (
        ["How to moor boat 111", "12"],
        ["How to moor boat 200", "1"],
    )


def test_a_formula_at_the_foot_keeps_its_number_and_a_sum_its_limits():
    math, small = {"math": True}, {"math": True, "size": 7}
    runs = [("y =", 150, 750, math), ("n", 168, 738, small), ("∑", 168, 750, math), ("i=1", 165, 762, small)]
    *_, formula = lay_out(page_of(*prose(600), *runs, ("x", 178, 750, math), ("(3)", 280, 750)))
    assert (formula.text, formula.marker, formula.hard) == (r"y = \sum_{i=1}^{n} x", "(3)", False)


def test_an_underscore_that_is_drawn_as_a_rule_joins_its_words():
    [block] = lay_out(
        page_of(("call size", 50, 300), ("t now", 97, 300), rules=[Box(93.5, 299.6, 96.5, 300)])
    )
    assert block.text == "call size_t now"


def test_an_address_beside_a_list_of_dates_is_no_part_of_it():
    address = [(text, 50, 200 + 12 * n) for n, text in enumerate(["Ada Quay", "7 Mill Lane", "Northport"])]
    dates = [("Issued:", 300, 194), ("3 May", 400, 194), ("Due:", 300, 208), ("9 June", 400, 208)]
    first, second = lay_out(page_of(*address, *dates))
    assert first.text == "Ada Quay\n7 Mill Lane\nNorthport"
    assert second.rows() == [["Issued:", "3 May"], ["Due:", "9 June"]]


def test_wide_spaces_between_sentences_make_no_table():
    runs = [
        (PROSE, 50, 200),
        ("So It Went On All Day", 320, 200),
        (f"{PROSE}.", 50, 212),
        ("It Was A Very Good Year", 327, 212),
    ]
    assert [block.kind for block in lay_out(page_of(*runs))] == ["text"]


def test_a_row_that_heads_a_group_does_not_end_its_table():
    def row(y, *texts):
        return [(text, 50 + 50 * column, y) for column, text in enumerate(texts)]

    numbers = ("1.5", "2.5", "3.5", "4.5", "5.5")
    group = [("Southern quays", 50, 242), ("which were dredged this year", 150, 242)]
    runs = [*row(200, *"ABCDEF"), *row(214, "Oslo", *numbers), *row(228, "Riga", *numbers), *group]
    [table] = lay_out(page_of(*runs, *row(256, "Bari", *numbers)))
    assert [each[0] for each in table.rows()] == ["A", "Oslo", "Riga", "Southern quays", "Bari"]


def test_a_listing_in_a_proportional_font_is_code_and_no_table():
    lines = ["int add(int a) {", "a = a + 1;", "return a;", "}"]
    runs = [
        run
        for n, text in enumerate(lines)
        for run in ((str(n + 1), 50, 200 + 12 * n), (text, 80, 200 + 12 * n))
    ]
    [code] = lay_out(page_of(*runs))
    assert code.kind == "code" and Counter(code.text.split()) == Counter(page_of(*runs).text.split())


def cells(top, *rows, step=14):
    """Their columns are 70 points apart."""
    return [(text, 50 + 70 * x, top + step * y) for y, row in enumerate(rows) for x, text in enumerate(row)]


def grid(xs, ys):
    return [Box(x, ys[0], x, ys[-1]) for x in xs] + [Box(xs[0], y, xs[-1], y) for y in ys]


HEADER = ["Port", "Ships", "Tons", "Fees"]
ROWS = [["Oslo", "12", "3.5", "80"], ["Riga", "14", "4.5", "90"], ["Bari", "16", "5.5", "70"]]
XS = [45, 115, 185, 255, 325]


def test_a_hyphen_stays_if_another_page_spells_it_and_is_marked_if_it_changes_the_sense():
    lines = [f"{PROSE} re-", f"enter {PROSE} re-", f"sign {PROSE} re-", f"turn {PROSE}"]
    first = page_of(*((line, 50, 300 + 12 * n) for n, line in enumerate(lines)))
    [[text], *_] = bound(first, *[page_of(*prose(300))] * 4, page_of(("Do not re-enter.", 50, 300)))
    assert text == f"{PROSE} re-enter {PROSE} re-sign {PROSE} return {PROSE}"
    assert copy_page(first).doubts == ["words that may be misread: sign"]


def test_a_head_that_stands_close_over_the_first_pages_title_is_given_once():
    head = ("Lease 17", 50, 40)
    first = page_of(head, ("Terms", 50, 60, {"size": 20}), *prose(80))
    assert [texts[0] for texts in bound(first, page_of(head, *prose(80)))] == [
        "Lease 17",
        " ".join([PROSE] * 10),
    ]


def test_a_row_that_is_cut_by_the_pages_end_is_whole_and_the_table_goes_on():
    first = page_of(*cells(700, HEADER, *ROWS, ["Quay of", "18", "6.5", "60"]))
    second = page_of(("the north", 50, 200), *cells(214, *ROWS))
    binder = Binder(Outline())
    for number, page in enumerate((first, second), 1):
        binder.add(sheet_of(number, copy_page(page)))
    [before], [after] = (sheet.blocks for sheet in binder.finish())
    assert before.rows()[-1][0] == "Quay of the north"
    assert after.continues and after.rows() == [HEADER, *ROWS]


def test_a_header_at_the_pages_top_is_no_running_head():
    long = [["Old Quay", "Ro Ro", "Dry Bulk", "Not Set"]] * 3
    table = lay_out(page_of(*cells(40, HEADER), *cells(62, *long, *ROWS, *ROWS)))[0]
    assert table.rows()[0] == HEADER


@pytest.mark.parametrize("heading", ["Tons", "Tons that were landed"])
def test_a_header_outside_the_rules_joins_its_table_and_is_marked_unless_it_fits(heading):
    header = [*HEADER[:2], heading, "Fees" * (heading == "Tons")]
    page = page_of(*cells(280, header), *cells(310, *ROWS), rules=grid(XS, [300, 314, 328, 342]))
    [table] = lay_out(page)
    assert (table.rows(), table.header_rows) == ([header, *ROWS], 1)
    assert bool(table.doubt) == (heading != "Tons")


def test_rows_after_a_blank_line_stay_in_their_table():
    totals = [(*run, {"bold": True}) for run in cells(368, ROWS[0])]
    [table] = lay_out(page_of(*cells(300, HEADER, *ROWS), *totals, *cells(382, *ROWS[1:])))
    assert table.rows() == [HEADER, *ROWS, *ROWS]


@pytest.mark.parametrize(
    "rules",
    [
        grid(XS, [290, 304]) + grid([45, 325], [304, 318, 332, 346]),
        grid(XS, [290, 304]) + grid(XS[1:], [304, 318, 332, 346]),
    ],
    ids=["rows without walls", "labels without floors"],
)
def test_a_table_that_is_ruled_in_part_keeps_its_cells(rules):
    [table] = lay_out(page_of(*cells(300, HEADER, *ROWS), rules=rules))
    assert table.rows() == [HEADER, *ROWS]


def test_a_table_in_a_cell_follows_the_table_that_holds_it():
    inner = [("a", 262, 370), ("1", 292, 370), ("b", 262, 384), ("2", 292, 384)]
    rules = grid(XS, [290, 304, 318, 332, 400]) + grid([260, 290, 320], [360, 374, 388])
    tables = lay_out(page_of(*cells(300, HEADER, *ROWS), *inner, rules=rules))
    assert [table.rows() for table in tables] == [[HEADER, *ROWS], [["a", "1"], ["b", "2"]]]
