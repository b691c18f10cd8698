// The conversation on the screen.

import { attachmentView } from "./attachment-view.js";
import { edit, remove, retry, retryWithout } from "./chat.js";
import { awaitsLoad, gateway } from "./connection.js";
import { $, clone, focusPrompt, listIn, partsOf, setText } from "./dom.js";
import { figureView } from "./figure-view.js";
import { formOf, outputView } from "./output-view.js";
import { attachmentsOf } from "./request.js";
import { asCurl, asPython, copyText } from "./snippets.js";
import { notify, onChange, redraw, state } from "./state.js";
import { drawTimeline } from "./timeline.js";

// `output` is the answer on the screen, where tags alone show nothing.
function endingOf({ status, finish, error }, output) {
  if (error?.inHindsight && !error.message) return error.inHindsight;
  if (status === "stopped") return "Stopped";
  if (status === "interrupted") return "Stopped by a reload";
  if (finish === "length") return "Cut off at the token limit";
  const isBlank = !output.ariaBusy && !output.textContent.trim() && !output.querySelector(".tag-picture, .tag-chart, hr");
  return status === "done" && isBlank ? "The answer was empty" : "";
}

let forgetCopy = () => {}; // only one button says "Copied", as the clipboard holds one thing

function offerCopy(button, makeText) {
  const label = button.textContent;
  button.onclick = async () => {
    forgetCopy();
    try {
      await copyText(await makeText());
    } catch (error) {
      let isLatest = true;
      forgetCopy = () => {
        isLatest = false;
        redraw();
      };
      return notify(`Nothing was copied: ${error.message}`, () => isLatest);
    }
    button.textContent = "Copied";
    const timer = setTimeout(() => (button.textContent = label), 1200);
    forgetCopy = () => {
      clearTimeout(timer);
      button.textContent = label;
    };
  };
}

function turnView(turn) {
  const node = clone("turn");
  const part = partsOf(node);
  const { answer } = turn;
  const upToHere = () => state.turns.slice(0, state.turns.indexOf(turn) + 1);
  const updateFiles = listIn(part.files, (attachment) => attachmentView(attachment));
  const updateOutput = outputView(part.output, answer, updateAnswer);
  const updateFigure = figureView(part.figure, upToHere(), updateAnswer);

  part.text.textContent = turn.text;
  part.edit.onclick = () => {
    edit(turn);
    $("prompt").focus();
  };
  const actions = { remove: () => remove(turn), retry: () => retry(turn), without: () => retryWithout(turn, answer.error.culprit) };
  for (const [name, action] of Object.entries(actions)) {
    part[name].onclick = () => {
      focusPrompt(); // the button goes with its turn
      action();
    };
  }
  part.source.onclick = () => {
    part.source.ariaPressed = String(part.source.ariaPressed !== "true");
    updateAnswer();
  };
  offerCopy(part.copy, () => answer.content.trimStart());
  offerCopy(part.curl, () => asCurl(upToHere()));
  offerCopy(part.python, () => asPython(upToHere()));

  function updateAnswer() {
    const isWriting = answer.status === "writing";
    part.answer.ariaBusy = isWriting ? "true" : null;
    part.thought.hidden = !answer.reasoning;
    setText(part.thoughtTitle, isWriting && !answer.content ? "Thinking…" : "Reasoning");
    setText(part.reasoning, answer.reasoning.trim());
    const remark = updateFigure(updateOutput(part.source.ariaPressed === "true"));
    node.classList.toggle("wide", !part.figure.hidden);
    setText(part.remark, awaitsLoad(answer) ? "Loading the model. The first time, this can take minutes." : remark);
    setText(part.error, answer.error?.message ?? "");
    setText(part.ending, endingOf(answer, part.output));
    setText(part.model, gateway.models.length > 1 && answer.model ? answer.model.id.split("/").pop() : "");
    if (answer.job?.timeline && part.timeline.hidden) drawTimeline(part.timeline, answer.job);
    part.actions.hidden = isWriting;
    part.copy.hidden = !answer.content.trim();
    part.source.hidden = !["markdown", "doctags"].includes(formOf(answer));
    part.without.hidden = !attachmentsOf(state.turns).some(({ id }) => id === answer.error?.culprit);
  }

  function update(index) {
    node.classList.toggle("edited", index === state.editing);
    node.classList.toggle("superseded", state.editing !== null && index >= state.editing);
    updateFiles(turn.attachments);
    updateAnswer();
  }
  return { node, update };
}

export function startThread() {
  const scroller = $("scroller");
  const updateTurns = listIn($("thread"), turnView);
  // The end stays in view, unless the reader has scrolled up.
  let [isFollowing, lastTop, lastTurn] = [true, 0, null];
  const follow = () => isFollowing && (scroller.scrollTop = scroller.scrollHeight);
  scroller.onscroll = () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    if (isAtEnd || scroller.scrollTop < lastTop) isFollowing = isAtEnd;
    lastTop = scroller.scrollTop;
  };
  // Whoever unfolds something wants to read it where it is.
  $("thread").addEventListener("click", ({ target }) => target.closest("summary, [aria-pressed]") && (isFollowing = false));
  const resizing = new ResizeObserver(follow);
  for (const each of [$("thread"), scroller]) resizing.observe(each);

  onChange(() => {
    $("welcome").hidden = state.turns.length > 0;
    updateTurns(state.turns);
    if (state.turns.at(-1) === lastTurn) return;
    [isFollowing, lastTurn] = [state.turns.length > 0, state.turns.at(-1)];
    follow();
  });
}
