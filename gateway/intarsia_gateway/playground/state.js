// The one state that both the screen and each request are made from. It lasts as long as the tab.
//
// A draft is { text, link, attachments }, and a turn is { text, attachments, answer, edit }, whose `edit` is a draft.
// An attachment is { id, kind, name, label, pages, frames }, with a `link` or with { size, onDisk } and bytes in files.js.
// An answer is { status, content, reasoning, settings, seen, model, error, finish, job }.

import { keepFiles, restoreFiles } from "./files.js";

const STORED = "intarsia-playground-1";
const MAX_UNDOS = 10;

export const emptyDraft = () => ({ text: "", link: "", attachments: [] });

export const state = {
  turns: [],
  draft: emptyDraft(),
  editing: null, // the index of the turn whose `edit` is in the composer
  undos: [], // each { turns, note }, the latest last
  redos: [],
  settings: { model: "", detail: "auto", thinking: "", temperature: "0", maxTokens: "", system: "", schema: "" },
  key: "",
};

// What a reload may forget.
export const passing = { notice: "", isNoticeTrue: () => true, isUnsaved: false, areFilesUnsaved: false };

const views = [];

export const onChange = (view) => views.push(view);
export const currentDraft = () => state.turns[state.editing]?.edit ?? state.draft;

export function redraw() {
  if (!passing.isNoticeTrue()) passing.notice = "";
  views.forEach((view) => view());
}

function allAttachments() {
  const turns = [...state.turns, ...[...state.undos, ...state.redos].flatMap(({ turns }) => turns)];
  return [state.draft, ...turns, ...turns.map((turn) => turn.edit)].flatMap((holder) => holder?.attachments ?? []);
}

const fileIds = () => new Set(allAttachments().filter(({ link }) => !link).map(({ id }) => id));

function save() {
  try {
    sessionStorage.setItem(STORED, JSON.stringify(state));
    passing.isUnsaved = false;
  } catch {
    passing.isUnsaved = true;
  }
}

async function saveFiles() {
  const failed = await keepFiles(fileIds()).then(() => false, () => true);
  if (failed === passing.areFilesUnsaved) return;
  passing.areFilesUnsaved = failed;
  redraw();
}

export function changed() {
  save();
  saveFiles();
  redraw();
}

// The notice goes once `isTrue` says that it no longer is.
export function notify(notice, isTrue = () => true) {
  Object.assign(passing, { notice, isNoticeTrue: isTrue });
  changed();
}

export function cancelEdit() {
  delete state.turns[state.editing]?.edit;
  state.editing = null;
}

// For an edit that is neither sent nor cancelled: what is new in it goes into the draft.
export function setEditAside() {
  const [turn, { draft }] = [state.turns[state.editing], state];
  if (!turn?.edit) return;
  const { text, link, attachments } = turn.edit;
  const isSecondLink = draft.link && link;
  draft.text = [draft.text, text !== turn.text && text, isSecondLink && link].filter(Boolean).join("\n");
  draft.link ||= link;
  draft.attachments.push(...attachments.filter(({ id }) => !turn.attachments.some((file) => file.id === id)));
  cancelEdit();
}

// `undos` are the ways back from these turns.
export function setTurns(turns, undos, redos = []) {
  setEditAside();
  Object.assign(state, { turns, undos: undos.slice(-MAX_UNDOS), redos });
  notify("");
}

export async function restore() {
  try {
    Object.assign(state, JSON.parse(sessionStorage.getItem(STORED)));
    await restoreFiles(fileIds());
  } catch {
    // The browser allows no storage. The first save finds that out too, and says so.
  }
  for (const { answer } of state.turns) if (answer.status === "writing") answer.status = "interrupted";
  addEventListener("pagehide", save); // an answer is not saved word by word
  addEventListener("focus", saveFiles); // a duplicate of this tab may have removed them
}
