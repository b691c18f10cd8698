// Starts the page, and runs its header and the form for the key.

import { isRunning, leaveEdit, newChat, stop } from "./chat.js";
import { startComposer } from "./composer.js";
import { cleanKey, gateway, refreshGateway } from "./connection.js";
import { $, focusPrompt, setText } from "./dom.js";
import { showSettings, startSettings } from "./settings.js";
import { changed, onChange, redraw, restore, state } from "./state.js";
import { startThread } from "./thread.js";

$("new-chat").onclick = () => {
  newChat();
  showSettings(false);
  focusPrompt();
};

$("key-form").onsubmit = async (event) => {
  event.preventDefault();
  state.key = cleanKey($("api-key").value);
  changed();
  await refreshGateway();
  if (isKeyRefused()) $("api-key").select();
};
$("api-key").onchange = () => $("key-form").requestSubmit();
$("api-key").oninput = redraw;

const isKeyRefused = () => gateway.needsKey && gateway.refusedKey && gateway.refusedKey === cleanKey($("api-key").value);

onChange(() => {
  const status = gateway.needsKey && gateway.refusedKey !== state.key ? "Connecting" : gateway.status;
  setText($("health"), status);
  $("health").className = status === "Ready" ? "ready" : /^(Waiting|Connecting)/.test(status) ? "" : "down";
  setText($("key-problem"), isKeyRefused() ? "The gateway does not take this key." : "");
  if (!gateway.needsKey && $("key-form").contains(document.activeElement)) focusPrompt();
  $("key-form").hidden = !gateway.needsKey;
});

$("viewer").onclick = ({ target }) => target.matches("video") || $("viewer").close();
$("viewer").onclose = () => $("enlarged").replaceChildren();

addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing || $("viewer").open) return;
  if ($("toggle-settings").ariaExpanded === "true" && $("toggle-settings").checkVisibility()) {
    showSettings(false);
    $("toggle-settings").focus();
  } else if (state.editing !== null) leaveEdit();
  else if (isRunning()) stop();
});
// A double click's second half would land on whatever has taken the first one's place, such as Stop on Send.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("[data-once]") && event.stopPropagation(), true);
addEventListener("focus", () => refreshGateway());
addEventListener("beforeunload", () => stop("interrupted")); // or it would look like a broken connection

await restore();
startSettings();
startThread();
startComposer();
changed();
document.body.inert = false;
focusPrompt();
refreshGateway();
