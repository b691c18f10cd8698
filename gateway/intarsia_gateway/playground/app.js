// The page's state and events. Text from users, files and the model reaches the page through textContent alone.

import { call, chatChunks } from "./api.js";
import { asPart, fromFile, fromLink, render } from "./attachments.js";
import { asCurl, asPython, copyText } from "./snippets.js";
import { drawTimeline } from "./timeline.js";

const EXAMPLE_SCHEMA = `{
  "type": "object",
  "properties": {
    "subject": {"type": "string", "maxLength": 40},
    "outdoors": {"type": "boolean"}
  },
  "required": ["subject", "outdoors"],
  "additionalProperties": false
}`;

const $ = (id) => document.getElementById(id);
const clone = (id) => $(id).content.firstElementChild.cloneNode(true);
const apiKey = () => $("api-key").value.trim();

let turns = []; // { message, attachments }, for the exchanges that got an answer
let pending = []; // attachments of the next message
let running = null; // the AbortController of the answer being written
let healthTimer;

function notify(message) {
  $("notice").textContent = message;
  $("notice").hidden = !message;
}

function setPending(attachments) {
  pending = attachments;
  const remove = (attachment) => {
    setPending(pending.filter((other) => other !== attachment));
    $("prompt").focus();
  };
  $("attachments").replaceChildren(...pending.map((attachment) => render(attachment, () => remove(attachment))));
}

async function attach(makeAttachments) {
  try {
    const added = await Promise.all(makeAttachments());
    setPending([...pending, ...added]);
    notify("");
    $("prompt").focus();
    return true;
  } catch (error) {
    notify(error.message);
    return false;
  }
}

const attachFiles = (files, onDisk) => attach(() => [...files].map((file) => fromFile(file, onDisk)));

function buildRequest(message) {
  const system = $("system").value.trim();
  const request = {
    model: $("model").value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...turns.map((turn) => turn.message), message],
    temperature: Number($("temperature").value),
  };
  if ($("max-tokens").value) request.max_completion_tokens = Number($("max-tokens").value);
  if ($("schema").value.trim()) {
    const schema = JSON.parse($("schema").value);
    request.response_format = { type: "json_schema", json_schema: { name: "answer", schema } };
  }
  return request;
}

// Follows the answer down the page, unless the reader has scrolled up.
function keepingInView(change) {
  const scroller = $("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  [$("send").hidden, $("stop").hidden] = [Boolean(running), !running];
}

async function send() {
  const text = $("prompt").value.trim();
  if (running || !(text || pending.length)) return;
  const attachments = pending;
  const detail = document.querySelector("[name=detail]:checked").value;
  const parts = [...attachments.map((attachment) => asPart(attachment, detail)), { type: "text", text }];
  const message = { role: "user", content: attachments.length ? parts : text };
  let request;
  try {
    request = buildRequest(message);
  } catch (error) {
    return notify(`The schema is not valid JSON: ${error.message}`);
  }

  const [question, answer] = [clone("question"), clone("answer")];
  question.querySelector("ul").append(...attachments.map((attachment) => render(attachment)));
  question.querySelector("p").textContent = text;
  question.addEventListener("load", () => answer.scrollIntoView(), { capture: true });
  $("welcome").hidden = true;
  $("thread").append(question, answer);
  answer.scrollIntoView();
  $("prompt").value = "";
  $("prompt").focus();
  setPending([]);
  notify("");

  const conversation = turns; // "New chat" may replace `turns` meanwhile
  const files = [...turns.flatMap((turn) => turn.attachments), ...attachments].filter((file) => file.onDisk);
  setRunning(new AbortController());
  const { content, jobId, failed } = await streamAnswer(answer, request, running.signal);
  setRunning(null);
  if (content) {
    conversation.push({ message, attachments }, { message: { role: "assistant", content }, attachments: [] });
  } else if (failed && !$("prompt").value && !pending.length) {
    $("prompt").value = text;
    setPending(attachments);
  }
  offerCopies(answer, request, files);
  if (jobId && !failed) await showTimeline(answer, jobId);
}

async function streamAnswer(answer, request, signal) {
  const [output, problem, ending] = [".output", ".problem", ".ending"].map((name) => answer.querySelector(name));
  const result = { content: "", jobId: null, failed: false };
  output.classList.toggle("code", "response_format" in request);
  try {
    for await (const { id, choices: [choice] } of chatChunks(request, apiKey(), signal)) {
      result.jobId = id;
      result.content += choice.delta.content ?? "";
      keepingInView(() => (output.textContent = result.content.trimStart()));
      if (choice.finish_reason === "length") ending.textContent = "Cut off at the token limit";
    }
  } catch (error) {
    result.failed = !signal.aborted;
    if (signal.aborted) ending.textContent = "Stopped";
    else keepingInView(() => Object.assign(problem, { textContent: error.message, hidden: false }));
    refreshHealth();
  }
  answer.removeAttribute("aria-busy");
  return result;
}

function offerCopies(answer, request, files) {
  const context = () => ({ baseUrl: new URL("v1", location.href).href, files, needsKey: Boolean(apiKey()) });
  const texts = {
    answer: () => answer.querySelector(".output").textContent,
    curl: () => asCurl(request, context()),
    python: () => asPython(request, context()),
  };
  for (const button of answer.querySelectorAll("[data-copy]")) {
    const label = button.textContent;
    button.onclick = async () => {
      await copyText(texts[button.dataset.copy]());
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = label), 1200);
    };
  }
  keepingInView(() => (answer.querySelector(".actions").hidden = false));
}

async function showTimeline(answer, jobId) {
  // The answer stands without its timeline, so a failure here is not shown.
  const job = await call(`v1/jobs/${jobId}`, apiKey()).then((response) => response.json(), () => null);
  if (job?.timeline) keepingInView(() => drawTimeline(answer.querySelector(".timeline"), job));
}

async function refreshHealth() {
  let status = "Gateway unreachable";
  try {
    const models = (await (await call("v1/models", apiKey())).json()).data.map((model) => model.id);
    const chosen = $("model").value;
    const option = (id) => new Option(models.length > 1 ? id : id.split("/").pop(), id, false, id === chosen);
    if (models.length) $("model").replaceChildren(...models.map(option));
    const { ready, missing } = await (await fetch("readyz")).json();
    status = ready ? "Ready" : `Waiting for ${missing.join(" and ")}`;
  } catch (error) {
    if (error.status) status = error.status === 401 ? "Needs an API key" : error.message;
    if (error.status === 401) {
      $("key-field").hidden = false;
      $("toggle-settings").ariaExpanded = "true";
    }
  }
  $("health").textContent = status;
  $("health").classList.toggle("ready", status === "Ready");
  clearTimeout(healthTimer);
  if (status !== "Ready") healthTimer = setTimeout(refreshHealth, 2000);
}

function showLinkRow(shown) {
  $("link-row").hidden = !shown;
  $("toggle-link").ariaExpanded = String(shown);
  $(shown ? "link" : "prompt").focus();
}

async function addLink() {
  if (!(await attach(() => [fromLink($("link").value)]))) return;
  $("link").value = "";
  showLinkRow(false);
}

function onEnter(field, action) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    action();
  });
}

onEnter($("prompt"), send);
onEnter($("link"), addLink);
$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("stop").onclick = () => {
  running?.abort();
  $("prompt").focus();
};
$("pick").onclick = () => $("picker").click();
$("picker").onchange = () => attachFiles($("picker").files, true).then(() => ($("picker").value = ""));
$("toggle-link").onclick = () => showLinkRow($("link-row").hidden);
$("add-link").onclick = addLink;
$("example-schema").onclick = () => ($("schema").value = EXAMPLE_SCHEMA);
$("api-key").onchange = refreshHealth;
$("toggle-settings").onclick = ({ currentTarget: button }) => {
  button.ariaExpanded = String(button.ariaExpanded !== "true");
};
$("new-chat").onclick = () => {
  running?.abort();
  turns = [];
  $("thread").replaceChildren();
  $("welcome").hidden = false;
  $("prompt").focus();
};
for (const button of $("suggestions").children) {
  button.onclick = () => {
    $("prompt").value = button.textContent;
    if (pending.length) send();
    else $("picker").click();
  };
}

addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  attachFiles(event.clipboardData.files, false);
});
const isAttachable = ({ dataTransfer }) => ["Files", "text/uri-list"].some((type) => dataTransfer.types.includes(type));
addEventListener("dragover", (event) => {
  if (!isAttachable(event)) return;
  event.preventDefault();
  $("drop-zone").hidden = false;
});
addEventListener("dragleave", (event) => ($("drop-zone").hidden ||= !event.relatedTarget));
addEventListener("drop", (event) => {
  if (!isAttachable(event)) return;
  event.preventDefault();
  $("drop-zone").hidden = true;
  const { files } = event.dataTransfer;
  if (files.length) attachFiles(files, true);
  else attach(() => [fromLink(event.dataTransfer.getData("URL"))]);
});

refreshHealth();
