// The gallery's script. Every row is searched, but cards are made only as the reader scrolls to them.
"use strict";

const CARDS_AT_ONCE = 48;
const MAX_CHOICES = 30; // a field with more values, or longer ones, is filtered by text
const MAX_CHOICE_LENGTH = 40;
const PROBABILITY = /_probability(?=(_\d+)?$)/;
const DOUBTFUL = 0.75;

const $ = (id) => document.getElementById(id);
const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const wordsOf = (text) => fold(text).split(/\s+/).filter(Boolean);
const isNumber = (text) => /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i.test(text);
const percent = (share) => Math.round(100 * share);
const { compare } = new Intl.Collator(undefined, { numeric: true });

// A string among the children becomes text, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const rows = $("rows").textContent.split("\n").filter(Boolean).map((line) => JSON.parse(line));
for (const row of rows) row.cells = new Map(Object.entries({ ...row.given, ...row.found }));
const columnsIn = (part) => [...new Set(rows.flatMap((row) => Object.keys(row[part])))];
const columns = [...new Set([...columnsIn("found"), ...columnsIn("given")])];
const valuesOf = (row, column) => [row.cells.get(column) ?? []].flat();
const hasOnePrompt = new Set(rows.flatMap((row) => row.prompts)).size === 1;

let shown = rows;

// Filters and orders

// `choices` are [text, test]. Each filter is { node, test }, where `test()` gives a test of rows, or nothing.
function choiceFilter(name, choices) {
  const select = element("select", { ariaLabel: name }, new Option("Any"), ...choices.map(([text]) => new Option(text)));
  return { node: element("label", {}, name, select), test: () => choices[select.selectedIndex - 1]?.[1] };
}

const counted = (text, test) => [`${text} (${rows.filter(test).length.toLocaleString("en")})`, test];

// A probability is filtered as the cards show it.
function rangeFilter(column, isShare) {
  const bound = (word) => element("input", { type: "number", step: "any", placeholder: isShare ? `${word} %` : word, ariaLabel: `${column} ${word}` });
  const [from, to] = [bound("from"), bound("to")];
  function test() {
    const [least, most] = [from.valueAsNumber, to.valueAsNumber];
    const isWithin = (value) => !(value < least || value > most);
    if (from.value || to.value) return (row) => valuesOf(row, column).map(isShare ? percent : Number).some(isWithin);
  }
  return { node: element("div", { className: "range" }, element("span", {}, column), from, to), test };
}

function textFilter(column) {
  const folded = new Map();
  const input = element("input", { type: "search", placeholder: "contains", ariaLabel: column });
  function test() {
    const words = wordsOf(input.value);
    if (!words.length) return null;
    return (row) => {
      const text = folded.get(row) ?? fold(valuesOf(row, column).join(" "));
      folded.set(row, text);
      return words.every((word) => text.includes(word));
    };
  }
  return { node: element("label", {}, column, input), test };
}

function fieldOf(column) {
  const values = [...new Set(rows.flatMap((row) => valuesOf(row, column)))];
  const isNumeric = values.length > 0 && values.every(isNumber);
  const isShare = isNumeric && PROBABILITY.test(column) && values.every((value) => value >= 0 && value <= 1);
  if (isNumeric) return { column, isNumeric, isShare, filter: rangeFilter(column, isShare) };
  const isChoice = values.length <= MAX_CHOICES && values.every((value) => value.length <= MAX_CHOICE_LENGTH);
  if (!isChoice) return { column, filter: textFilter(column) };
  const choices = values.sort(compare).map((value) => counted(value, (row) => valuesOf(row, column).includes(value)));
  const isEmpty = (row) => !valuesOf(row, column).length;
  return { column, filter: choiceFilter(column, rows.some(isEmpty) ? [...choices, counted("Empty", isEmpty)] : choices) };
}

const fields = columns.map(fieldOf);
const filters = fields.map(({ filter }) => filter);
if (rows.some((row) => row.error)) {
  filters.unshift(choiceFilter("Rows", [counted("Answered", (row) => !row.error), counted("Failed", (row) => row.error)]));
}

// Rows that have no key come last, in either direction.
function ordered(keyOf, sign) {
  return (some) => {
    const keyed = some.map((row) => [keyOf(row), row]);
    const order = ([one], [other]) => sign * (typeof one === "number" ? one - other : compare(one, other));
    return [...keyed.filter(([key]) => key !== undefined).sort(order), ...keyed.filter(([key]) => key === undefined)].map(([, row]) => row);
  };
}

const probabilities = fields.filter(({ isShare }) => isShare).map(({ column }) => column);
const leastProbability = (row) => probabilities.flatMap((column) => valuesOf(row, column)).map(Number).sort((a, b) => a - b)[0];
const orders = [
  ["Input order", (some) => some],
  ...(probabilities.length ? [["Least sure first", ordered(leastProbability, 1)]] : []),
  ...fields.flatMap(({ column, isNumeric }) => {
    const keyOf = (row) => valuesOf(row, column).map(isNumeric ? Number : String)[0];
    const [up, down] = isNumeric ? ["lowest first", "highest first"] : ["A to Z", "Z to A"];
    return [[`${column}, ${up}`, ordered(keyOf, 1)], [`${column}, ${down}`, ordered(keyOf, -1)]];
  }),
];

let sorted = { index: 0, rows };

// The search finds only what a row's card or large view shows.
function textOf(row) {
  const values = (cells) => Object.entries(cells).flatMap(([column, value]) => (probabilities.includes(column) ? [] : value));
  const found = row.answers?.map(({ text }) => text) ?? values(row.found);
  return (row.text ??= fold([row.label, row.error, ...found, ...values(row.given)].join("\n")));
}

function update() {
  const words = wordsOf($("search").value);
  const tests = filters.map((filter) => filter.test()).filter(Boolean);
  const index = $("sort").selectedIndex;
  if (index !== sorted.index) sorted = { index, rows: orders[index][1](rows) };
  shown = sorted.rows.filter((row) => tests.every((test) => test(row)) && words.every((word) => textOf(row).includes(word)));
  const [some, all] = [shown, rows].map(({ length }) => length.toLocaleString("en"));
  $("count").textContent = words.length || tests.length ? `${some} of ${all}` : "";
  $("toggle-filters").textContent = tests.length ? `Filters (${tests.length})` : "Filters";
  $("clear").hidden = !(words.length || tests.length || index);
  $("nothing").hidden = shown.length > 0;
  $("cards").replaceChildren();
  addCards(CARDS_AT_ONCE);
}

// Cards

// The pictures follow this script in the file, so the browser may not have reached this one yet.
function fillPicture(image, id) {
  const source = $(id);
  if (source?.nextSibling) image.src ||= `data:image/webp;base64,${source.textContent}`;
  else if (document.readyState === "loading") setTimeout(fillPicture, 50, image, id);
  return image;
}

function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// A box around each value. The drawing is fitted to its place as the picture is, so the two coincide.
function marksOf(row, [page, width, height], chosen) {
  const margin = Math.max(width, height) / 300;
  const boxes = row.marks.filter(([, own]) => own === page).map(([column, , [left, top, right, bottom]]) => {
    const place = { x: left * width - margin, y: top * height - margin, width: (right - left) * width + 2 * margin, height: (bottom - top) * height + 2 * margin };
    const kinds = [column === chosen && "chosen", !row.cells.has(column) && "guess"].filter(Boolean);
    return drawing("rect", { ...place, class: kinds.join(" ") }, drawing("title", {}, column));
  });
  return boxes.length ? [drawing("svg", { viewBox: `0 0 ${width} ${height}`, "aria-hidden": true }, ...boxes)] : [];
}

// The page of the `chosen` column's value, or else the first.
function pictureOf(row, chosen) {
  const wanted = row.marks.find(([column]) => column === chosen)?.[1];
  const picture = row.pictures.find(([page]) => page === wanted) ?? row.pictures[0];
  if (!picture) return [element("span", { className: "no-picture" }, row.isVideo ? "Video" : "No preview")];
  const image = fillPicture(element("img", { alt: "", decoding: "async" }), `picture-${row.position}-${picture[0]}`);
  return [image, ...marksOf(row, picture, chosen)];
}

function placeButtons(row) {
  const pages = new Map(row.marks.map(([column]) => [column, row.marks.find(([own]) => own === column)[1]]));
  const buttons = [...pages].map(([column, page]) => {
    const onclick = () => $("stage").replaceChildren(...pictureOf(row, column));
    return element("button", { type: "button", onclick }, `${column}, page ${page}`);
  });
  return buttons.length ? element("div", { className: "places", role: "group", ariaLabel: "Show on the page" }, ...buttons) : "";
}

// A field's probability stands beside its value.
function cellList(cells) {
  const chances = new Map(probabilities.map((column) => [column.replace(PROBABILITY, ""), cells[column]]));
  const isBeside = (column) => probabilities.includes(column) && Object.hasOwn(cells, column.replace(PROBABILITY, ""));
  const pairs = Object.entries(cells).filter(([column]) => !isBeside(column)).flatMap(([column, value]) => {
    const isAlone = probabilities.includes(column);
    const chance = isAlone ? value : chances.get(column);
    const mark = chance ? element("small", { className: chance < DOUBTFUL ? "doubtful" : "" }, `${percent(chance)}%`) : "";
    return [element("dt", {}, column), element("dd", { dir: "auto" }, isAlone ? "" : [value].flat().join(String(value).includes(" · ") ? "\n" : ", "), mark)];
  });
  return element("dl", {}, ...pairs);
}

function contentOf(row, isWhole) {
  const prompt = (text) => element("h3", { dir: "auto" }, text);
  const answers = row.answers?.flatMap(({ text, ending }, number) => [
    isWhole || !hasOnePrompt ? prompt(row.prompts[number]) : "",
    element("p", { dir: "auto" }, text, ending ? element("small", { className: "doubtful" }, ending) : ""),
  ]);
  return [
    element("h2", {}, element("span", {}, `${row.position} `), element("bdi", {}, row.label)),
    row.error && element("p", { className: "error" }, row.error),
    ...(answers ?? [cellList(row.found)]),
    ...(isWhole && !answers ? row.prompts.map(prompt) : []),
  ];
}

const clipping = new ResizeObserver((entries) => {
  for (const { target } of entries) target.nextSibling.hidden = target.scrollHeight <= target.clientHeight + 1;
});

function cardOf(row, index) {
  const onclick = () => openRow(index);
  const text = element("div", { className: "text" }, ...contentOf(row, false));
  clipping.observe(text);
  return element(
    "article",
    { className: row.error ? "failed" : "" },
    element("button", { className: row.isVideo ? "picture video" : "picture", ariaLabel: `Open ${row.label}`, onclick }, ...pictureOf(row)),
    text,
    element("button", { className: "more", hidden: true, onclick }, "Read all"),
  );
}

const nearEnd = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && addCards(CARDS_AT_ONCE), { rootMargin: "800px" });

function addCards(count) {
  const start = $("cards").childElementCount;
  if (!start) clipping.disconnect();
  $("cards").append(...shown.slice(start, start + count).map((row, index) => cardOf(row, start + index)));
  nearEnd.disconnect(); // observing anew reports the end again if it is still near
  if (start + count < shown.length) nearEnd.observe($("end"));
}

// One row, large

let opened = 0;

// It shows the copy in this page, since another file may have taken the original's place.
function openRow(index) {
  const row = shown[index];
  if (!row) return;
  opened = index;
  const href = row.original + (row.page ? `#page=${row.page}` : "");
  const link = row.original && element("a", { href, target: "_blank", rel: "noreferrer" }, "Open the original");
  $("stage").replaceChildren(...pictureOf(row));
  $("details").replaceChildren(...contentOf(row, true), placeButtons(row), cellList(row.given), link);
  $("details").scrollTop = 0;
  $("place").textContent = `${(index + 1).toLocaleString("en")} of ${shown.length.toLocaleString("en")}`;
  [$("previous").ariaDisabled, $("next").ariaDisabled] = [String(index === 0), String(index === shown.length - 1)];
  if (!$("viewer").open) $("viewer").showModal();
}

$("previous").onclick = () => openRow(opened - 1);
$("next").onclick = () => openRow(opened + 1);
$("close").onclick = () => $("viewer").close();
$("viewer").addEventListener("click", ({ target }) => target === $("viewer") && $("viewer").close());
$("viewer").onclose = () => {
  if ($("viewer").open) return; // the event comes late, and another row may be open by then
  $("stage").replaceChildren();
  addCards(Math.max(opened + 1 - $("cards").childElementCount, 0));
  $("cards").children[opened]?.firstChild.focus();
};
addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if ($("viewer").open && step) openRow(opened + step);
  if (event.key !== "/" || $("viewer").open || event.target.matches("input")) return;
  event.preventDefault();
  $("search").focus();
});

$("sort").append(...orders.map(([text]) => new Option(text)));
$("filters").append(...filters.map(({ node }) => node));
$("toggle-filters").ariaExpanded = String(innerWidth > 700 && filters.length <= 12);
$("toggle-filters").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
$("controls").oninput = update;
$("controls").onsubmit = (event) => event.preventDefault();
$("controls").onreset = () => {
  $("search").focus();
  setTimeout(update); // the fields are emptied after this event
};
update();
