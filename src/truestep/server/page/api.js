// Requests to the server that sent this page. Paths are relative, so a proxy may add a prefix.
import { $ } from "./dom.js";

const STORED_KEY = "truestep-key";
const PATIENCE_MILLISECONDS = 15_000;
let asking = null;

/** Like fetch, but it sends the key, and asks for it for as long as the server refuses. */
export async function request(path, { signal, ...options } = {}) {
  for (;;) {
    const key = sessionStorage.getItem(STORED_KEY);
    const headers = { "Content-Type": "application/json" };
    // A header holds bytes, and the server compares the key's UTF-8.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const until = signal ?? AbortSignal.timeout(PATIENCE_MILLISECONDS);
    const reply = await fetch(path, { cache: "no-store", ...options, headers, signal: until });
    if (reply.status !== 401) return reply;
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

/** The events of a streamed POST. A refusal, an error event and a stream that breaks off all throw. */
export async function* stream(path, body, signal) {
  const reply = await request(path, { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal });
  if (!reply.ok) {
    const refusal = await reply.json().catch(() => ({}));
    throw new Error(refusal.error?.message ?? `HTTP ${reply.status}`);
  }
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the reply broke off");
}
