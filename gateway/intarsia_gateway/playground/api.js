// Calls to the gateway. Paths are relative, so the page works behind a proxy's prefix.

import { state } from "./state.js";

export class ApiError extends Error {
  // `inHindsight` is what is left to say once the cause has passed.
  constructor(message, status, inHindsight) {
    super(message);
    Object.assign(this, { status, inHindsight });
  }
}

export const NO_WORKER = "Not sent: the model was not running";
const UNREACHABLE = "The gateway cannot be reached. Check that the server is running.";
const BROKEN_OFF = "The connection to the gateway closed before the answer was finished.";

// A header takes one byte for each character, and the gateway compares UTF-8.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// `body` is a Blob or a JSON text.
export async function call(path, { body, signal } = {}) {
  const headers = state.key ? { Authorization: `Bearer ${asHeader(state.key)}` } : {};
  if (typeof body === "string") headers["Content-Type"] = "application/json";
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, signal, body }).catch(() => null);
  if (!response) throw new ApiError(UNREACHABLE, undefined, "Not sent: the gateway was out of reach");
  if (response.ok) return response;
  if (response.status === 401) throw new ApiError("The gateway needs a valid API key. Enter it above.", 401, "Not sent: it needed the key");
  const message = (await response.json().catch(() => null))?.error?.message;
  if (/^no worker is running/.test(message)) throw new ApiError(message, response.status, NO_WORKER);
  if (message) throw new ApiError(message, response.status);
  throw new ApiError(`Something between this page and the gateway answered with HTTP ${response.status}.`);
}

export async function* chatChunks(body, signal) {
  const response = await call("v1/chat/completions", { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(BROKEN_OFF);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
