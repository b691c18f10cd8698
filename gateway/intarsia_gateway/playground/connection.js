// What the page knows of the gateway: its health, its models and limits, and whether it takes the key.

import { NO_WORKER, call } from "./api.js";
import { redraw, state } from "./state.js";

const WATCH_MS = 2000;
const PATIENCE_MS = 8000;
const UNREACHABLE = "Gateway unreachable";

export const gateway = { status: "Connecting", needsKey: false, refusedKey: "", models: [], default_model: null, limits: null };

let looks = 0;
let timer;

export function chosenModel() {
  const named = (name) => gateway.models.find(({ id }) => id === name);
  return named(state.settings.model) ?? named(gateway.default_model) ?? gateway.models[0];
}

// What a model that is trained on one prompt is asked. Empty for any other.
export function ownPrompt() {
  const prompt = chosenModel()?.page_prompt ?? "";
  return /docling/.test(prompt) ? prompt : "";
}

// Whether `answer` waits for a model that the server has yet to load.
export function awaitsLoad({ status, settings, content, reasoning }) {
  const model = gateway.models.find(({ id }) => id === settings.model);
  return status === "writing" && !content && !reasoning && model?.is_loaded === false;
}

// Without what mail and chat programs put around a key.
export function cleanKey(text) {
  const visible = text.replace(/[\p{Cc}\p{Cf}]/gu, "").trim();
  return visible.replace(/^Bearer\s+/i, "").replace(/^["'`“”„‘’«]\s*(.*?)\s*["'`“”‘’»]$/, "$1");
}

async function look(isThorough) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const { key } = state;
  try {
    const { ready, missing } = await (await fetch("readyz", { signal })).json();
    const status = ready ? "Ready" : `Waiting for ${missing.join(" and ")}`;
    // Unlike `readyz`, the next call counts in the metrics, so an idle page does not repeat it.
    if (!isThorough && gateway.needsKey) return {};
    if (missing.includes("redis") || (!isThorough && status === gateway.status)) return { status };
    return { ...(await (await call("playground/api/stack", { signal })).json()), status, needsKey: false };
  } catch (error) {
    if (error.status !== 401) return { status: UNREACHABLE, needsKey: false };
    return { status: key ? "Wrong API key" : "Needs an API key", needsKey: true, refusedKey: key };
  }
}

// Whether the cause of the answer's error is gone.
function hasPassed({ error, settings }) {
  if (!error?.inHindsight || gateway.needsKey || gateway.status === UNREACHABLE) return false;
  const isOffered = !settings.model || gateway.models.some(({ id }) => id === settings.model);
  return error.inHindsight !== NO_WORKER || (gateway.status === "Ready" && isOffered);
}

export async function refreshGateway(isThorough = true) {
  clearTimeout(timer);
  const number = ++looks;
  const found = await look(isThorough);
  if (number !== looks) return;
  Object.assign(gateway, found);
  for (const { answer } of state.turns) if (hasPassed(answer)) answer.error.message = "";
  timer = setTimeout(() => refreshGateway(state.turns.some(({ answer }) => awaitsLoad(answer))), WATCH_MS);
  redraw();
}
