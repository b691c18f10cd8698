// What can be done to the conversation: ask, stop, retry, edit, remove and undo.

import { call, chatChunks } from "./api.js";
import { chosenModel, gateway, ownPrompt, refreshGateway } from "./connection.js";
import { asJson, attachmentsOf, dataUrlsOf, explained, foreseenError, requestOf } from "./request.js";
import { checkSettings } from "./settings.js";
import { cancelEdit, changed, emptyDraft, notify, redraw, setEditAside, setTurns, state } from "./state.js";

let running = null; // { answer, controller }

export const isRunning = () => running !== null;

export function stop(status = "stopped") {
  if (!running) return;
  running.controller.abort();
  running.answer.status = status;
  running = null;
  changed();
}

const withUndo = (note) => [...state.undos, { turns: state.turns, note }];

// Puts the question after `earlier`, in place of whatever is there. False if the settings do not allow it.
function ask(earlier, { text, attachments }, undos) {
  if (!checkSettings()) return false;
  stop();
  const model = chosenModel();
  const settings = { ...state.settings, model: model?.id ?? "", thinking: model?.thinks ? state.settings.thinking : "" };
  const seen = attachmentsOf([...earlier, { attachments }]).map(({ id }) => id);
  const answer = { status: "writing", content: "", reasoning: "", settings, seen };
  running = { answer, controller: new AbortController() };
  const turns = [...earlier, { text: text || ownPrompt(), attachments, answer }];
  setTurns(turns, undos);
  write(answer, turns, running.controller.signal);
  refreshGateway(); // an idle model may have been unloaded
  return true;
}

async function write(answer, turns, signal) {
  let jobId, frame;
  try {
    const attachments = attachmentsOf(turns);
    answer.error = foreseenError(attachments, gateway.limits);
    if (answer.error) throw new Error(answer.error.message);
    const urls = await dataUrlsOf(attachments);
    const body = asJson({ ...requestOf(turns, answer.settings), stream: true }, ({ id }) => urls.get(id));
    for await (const { id, model, choices: [choice] } of chatChunks(body, signal)) {
      if (signal.aborted) break;
      jobId = id;
      answer.model ??= { id: model, family: gateway.models.find((each) => each.id === model)?.family };
      answer.content += choice.delta.content ?? "";
      answer.reasoning += choice.delta.reasoning_content ?? "";
      answer.finish = choice.finish_reason;
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(redraw);
    }
  } catch (error) {
    if (!signal.aborted) answer.error ??= { ...explained(error.message, turns), inHindsight: error.inHindsight };
  }
  if (!signal.aborted) {
    answer.status = answer.error ? "failed" : "done";
    running = null;
    changed();
  }
  if (answer.error) await refreshGateway();
  else if (jobId) await addJob(answer, jobId);
}

async function addJob(answer, jobId) {
  // The answer stands without its timeline, so a failure here is not shown.
  const job = await call(`v1/jobs/${jobId}`).then((response) => response.json()).catch(() => null);
  if (job) answer.job = { timeline: job.timeline, usage: job.usage };
  changed();
}

export function sendDraft() {
  const edited = state.turns[state.editing];
  const { text, attachments } = edited?.edit ?? state.draft;
  if (!text.trim() && !attachments.length) return;
  if (running && !edited) return notify("The answer is still being written. Wait for it, or stop it.", isRunning);
  const earlier = state.turns.slice(0, state.editing ?? undefined);
  if (!checkSettings()) return;
  if (edited) cancelEdit();
  else state.draft = emptyDraft();
  ask(earlier, { text: text.trim(), attachments }, edited ? withUndo("The question was replaced.") : []);
}

// Retrying once more keeps the same Undo, which leads back to before the first try.
export function retry(turn) {
  const index = state.turns.indexOf(turn);
  const isLast = turn === state.turns.at(-1);
  const note = isLast ? "The answer was replaced." : "Later messages were removed.";
  const losesNothing = isLast && (!turn.answer.content || state.undos.at(-1)?.retried === index);
  const undos = losesNothing ? state.undos : [...state.undos, { turns: state.turns, note, retried: index }];
  ask(state.turns.slice(0, index), turn, undos);
}

export function retryWithout(turn, id) {
  const without = (each) =>
    each.attachments.some((file) => file.id === id) ? { ...each, attachments: each.attachments.filter((file) => file.id !== id) } : each;
  const isLeft = ({ text, attachments }) => text || attachments.length;
  const turns = state.turns.slice(0, state.turns.indexOf(turn) + 1).map(without);
  if (isLeft(turns.at(-1))) return ask(turns.slice(0, -1).filter(isLeft), turns.at(-1), withUndo("The file was removed."));
  remove(turn);
}

export function edit(turn) {
  if (turn !== state.turns[state.editing]) setEditAside();
  turn.edit ??= { ...emptyDraft(), text: turn.text, attachments: structuredClone(turn.attachments) };
  state.editing = state.turns.indexOf(turn);
  notify("");
}

export function leaveEdit() {
  cancelEdit();
  notify("");
}

export function remove(turn) {
  stop();
  setTurns(state.turns.filter((other) => other !== turn), withUndo("The question was removed."));
}

export function newChat() {
  stop();
  if (state.turns.length) setTurns([], withUndo("The last chat was cleared."));
  else notify("");
}

export function undo() {
  stop();
  const last = state.undos.at(-1);
  setTurns(last.turns, state.undos.slice(0, -1), [...state.redos, { ...last, turns: state.turns }]);
}

export function redo() {
  stop();
  const next = state.redos.at(-1);
  setTurns(next.turns, [...state.undos, { ...next, turns: state.turns }], state.redos.slice(0, -1));
}
