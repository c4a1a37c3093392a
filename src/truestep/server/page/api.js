// Requests to the server that sent this page. Paths are relative, so a proxy may add a prefix.
// Every error thrown here has a message that is written for people: none is the browser's own.
import { $ } from "./dom.js";

const STORED_KEY = "truestep-key";
const PATIENCE_MILLISECONDS = 15_000;
const BROKE_OFF = "The reply broke off.";
let asking = null;

/** For `catch`: throws `message` in place of the browser's error. */
const failWith = (message) => (cause) => {
  throw new Error(message, { cause });
};

/** Like fetch, but it sends the key. On a page with the dialog, it asks for as long as the server refuses. */
export async function request(path, { signal, ...options } = {}) {
  for (;;) {
    const key = sessionStorage.getItem(STORED_KEY);
    const headers = { "Content-Type": "application/json" };
    // A header holds bytes, and the server compares the key's UTF-8.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const until = signal ?? AbortSignal.timeout(PATIENCE_MILLISECONDS);
    const sending = fetch(path, { cache: "no-store", ...options, headers, signal: until });
    const reply = await sending.catch(failWith("The server cannot be reached."));
    if (reply.status !== 401 || !$("#unlock")) return reply;
    if (key === sessionStorage.getItem(STORED_KEY)) await (asking ??= askForKey(key !== null));
  }
}

function askForKey(refused) {
  const dialog = $("#unlock");
  $(".error", dialog).hidden = !refused;
  $("input", dialog).value = "";
  dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // nothing works without it
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED_KEY, $("input", dialog).value.trim());
      asking = null;
      dialog.close();
      resolve();
    };
  });
}

/** The reply to a GET, or with a body to a POST. A refusal throws. */
async function accepted(path, body, signal) {
  const reply = await request(path, body ? { method: "POST", body: JSON.stringify(body), signal } : { signal });
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => null); // a proxy's is not JSON
  throw new Error(refusal?.error?.message ?? `The server answered with HTTP ${reply.status}.`);
}

export async function fetchJson(path, body, signal) {
  const reply = await accepted(path, body, signal);
  return parse(await reply.text().catch(failWith(BROKE_OFF)));
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new Error("The server's reply cannot be read.", { cause });
  }
}

/** The events of a streamed POST. A refusal, an error event and a stream that breaks off all throw. */
export async function* stream(path, body, signal) {
  const reply = await accepted(path, { ...body, stream: true }, signal);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const piece = await reader.read().catch(failWith(BROKE_OFF));
    if (piece.done) throw new Error(BROKE_OFF);
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const event = parse(data);
      if (event.error) throw new Error(event.error.message ?? BROKE_OFF);
      yield event;
    }
  }
}
