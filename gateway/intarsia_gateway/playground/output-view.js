// An answer's text: as it was written, as Markdown, or as a DocTags page.

import { call } from "./api.js";
import { element } from "./dom.js";

const RENDER_PAUSE_MS = 300;
const MARKS = /[*_`#|]|^\s*([-+>]|\d+[.)])\s/m;
const DOCTAGS = /^\s*<doctag>|(<loc_\d+>){4}/;
const JSON_START = /^(\{\s*"|\[\s*[{[])/;

export function formOf({ content, settings }) {
  if (settings.schema.trim() || JSON_START.test(content.trimStart())) return "code";
  if (DOCTAGS.test(content)) return "doctags";
  return MARKS.test(content) ? "markdown" : "plain";
}

// `update(showsSource)` returns the boxes of DocTags. `onRendered` is called when the gateway's HTML has come back.
export function outputView(node, answer, onRendered) {
  const rendering = { asked: "", html: undefined, isBusy: false }; // `html` is null if the gateway gave none
  let shown = [];
  let boxes = [];

  async function render(form, text) {
    Object.assign(rendering, { asked: text, isBusy: true });
    const reply = call("playground/api/html", { body: JSON.stringify({ form, text }) });
    rendering.html = await reply.then(async (response) => (await response.json()).html).catch(() => null);
    onRendered();
    if (answer.status === "writing") await new Promise((resolve) => setTimeout(resolve, RENDER_PAUSE_MS));
    rendering.isBusy = false;
    onRendered();
  }

  return function update(showsSource) {
    const text = answer.content.trimStart();
    const form = formOf(answer);
    const isRich = form === "markdown" || form === "doctags";
    if (isRich && !rendering.isBusy && rendering.asked !== text) render(form, text);
    // Until its HTML comes, Markdown can be read as it is, and DocTags cannot.
    const html = !isRich ? null : rendering.html === undefined && form === "doctags" ? "" : (rendering.html ?? null);
    node.ariaBusy = isRich && rendering.isBusy ? "true" : null;
    const showsText = showsSource || html === null;
    const now = [form, showsSource, html, showsText && text];
    if (now.every((value, index) => value === shown[index])) return boxes;
    shown = now;

    const page = Object.assign(element("div"), { innerHTML: html }); // the gateway has escaped all that the model wrote
    boxes = [...page.querySelectorAll("data")].map((box) => ({ corners: JSON.parse(box.value), node: box.parentNode }));
    node.className = `output ${showsSource ? "code" : isRich && showsText ? "plain" : form}`;
    node.replaceChildren(...(showsText ? [text] : page.childNodes));
    return boxes;
  };
}
