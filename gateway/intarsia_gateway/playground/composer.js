// The box in which the draft is written, and every way of putting something into it.

import { attachmentView } from "./attachment-view.js";
import { attachFiles, attachLink, attaching } from "./attachments.js";
import { isRunning, leaveEdit, redo, sendDraft, stop, undo } from "./chat.js";
import { chosenModel, ownPrompt } from "./connection.js";
import { $, element, focusPrompt, listIn, setText, setValue } from "./dom.js";
import { changed, currentDraft, notify, onChange, passing, redraw, state } from "./state.js";

const UNSAVED = "The browser has no room to keep this chat, so a reload would lose some of it.";

let isLinkRowOpen = false;

function addText(text) {
  const draft = currentDraft();
  if (!draft.text.endsWith(text)) draft.text += (/\S$/.test(draft.text) ? "\n" : "") + text;
  changed();
}

// Whether the link's field is empty now.
async function takeLink() {
  const draft = currentDraft();
  const { link } = draft;
  draft.link = ""; // at once, or a double click would attach it twice
  const isTaken = !link.trim() || (await attachLink(link));
  if (!isTaken) draft.link = link;
  if (!isTaken) notify(passing.notice, () => currentDraft().link === link);
  isLinkRowOpen = !isTaken;
  changed();
  if (isTaken) focusPrompt();
  else $("link").focus();
  return isTaken;
}

let sending = null;

function send() {
  sending ??= attaching.then(takeLink).then((isTaken) => isTaken && sendDraft()).finally(() => (sending = null));
}

function suggestions() {
  const { sees_images: sees = true, page_prompt: pagePrompt } = chosenModel() ?? {};
  if (!sees) return [];
  if (ownPrompt()) return [ownPrompt()];
  if (state.draft.attachments.some(({ kind }) => kind === "video")) return ["Describe this video."];
  return ["Describe this image.", "What does the text say?", pagePrompt ?? "Convert this page to Markdown."];
}

function suggestionView(text) {
  const node = element("button", "", text);
  node.onclick = () => {
    const { text: typed, attachments, link } = state.draft;
    addText(text);
    focusPrompt();
    if (!attachments.length && !link) $("picker").click();
    else if (!typed.trim()) send();
  };
  return { node, update() {} };
}

function draftAttachmentView(attachment) {
  return attachmentView(attachment, () => {
    currentDraft().attachments = currentDraft().attachments.filter((other) => other !== attachment);
    changed();
    focusPrompt();
  });
}

function onEnter(field, action) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    action();
  });
}

function onPaste(event) {
  const { files } = event.clipboardData;
  const text = event.clipboardData.getData("text/plain");
  // A file manager puts the names of the files beside them.
  const isNames = text.split(/\r\n?|\n/).every((line) => !line || [...files].some(({ name }) => line.endsWith(name)));
  if (files.length && isNames) event.preventDefault();
  else if (text && !event.target.matches?.("input, textarea")) addText(text);
  if (files.length) attachFiles(files, false);
}

function takeDrops() {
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
    else attachLink(event.dataTransfer.getData("URL"));
    focusPrompt();
  });
}

export function startComposer() {
  const updateAttachments = listIn($("attachments"), draftAttachmentView);
  const updateSuggestions = listIn($("suggestions"), suggestionView);
  for (const [id, name] of [["prompt", "text"], ["link", "link"]]) {
    $(id).oninput = () => {
      currentDraft()[name] = $(id).value;
      changed();
    };
  }
  onEnter($("prompt"), send);
  onEnter($("link"), takeLink);
  $("add-link").onclick = takeLink;
  $("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  for (const [id, action] of Object.entries({ stop, undo, redo, "leave-edit": leaveEdit })) {
    $(id).onclick = () => {
      action();
      focusPrompt();
    };
  }
  $("pick").onclick = () => $("picker").click();
  $("picker").onchange = () => {
    attachFiles($("picker").files, true);
    $("picker").value = "";
    focusPrompt();
  };
  $("toggle-link").onclick = () => {
    if (!$("link-row").hidden) return takeLink();
    isLinkRowOpen = true;
    redraw();
    $("link").focus();
  };
  addEventListener("paste", onPaste);
  takeDrops();

  onChange(() => {
    const draft = currentDraft();
    const isEditing = state.editing !== null;
    setValue($("prompt"), draft.text);
    setValue($("link"), draft.link);
    updateAttachments(draft.attachments);
    updateSuggestions(suggestions());
    $("link-row").hidden = !isLinkRowOpen && !draft.link;
    $("toggle-link").ariaExpanded = String(!$("link-row").hidden);
    $("edit-bar").hidden = !isEditing;
    [$("undo").hidden, $("redo").hidden] = [!state.undos.length, !state.redos.length];
    $("undo-bar").hidden = isEditing || ($("undo").hidden && $("redo").hidden);
    setText($("undo-note"), state.redos.length ? "Undone." : (state.undos.at(-1)?.note ?? ""));
    setText($("notice"), passing.notice || (passing.isUnsaved || passing.areFilesUnsaved ? UNSAVED : ""));
    const focusedButton = [$("send"), $("stop")].find((button) => button === document.activeElement);
    $("send").hidden = isRunning() && !isEditing;
    $("stop").hidden = !$("send").hidden;
    if (focusedButton?.hidden) focusPrompt();
  });
}
