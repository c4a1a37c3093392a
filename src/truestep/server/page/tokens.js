// A reply, token by token: each is coloured by its probability, and shows its alternatives to a pointer or a key.
import { $, element, row } from "./dom.js";

const ROW_PIXELS = 25;
const MOVES = {
  ArrowLeft: (index) => index - 1,
  ArrowUp: (index) => index - 1,
  ArrowRight: (index) => index + 1,
  ArrowDown: (index) => index + 1,
  Home: () => 0,
  End: (index, count) => count - 1,
};
const tip = $("#alternatives");
const entriesOf = new WeakMap();
let described = null; // the span whose alternatives are open

export class ReplyView {
  element = element("div", { className: "turn assistant" });
  text = "";
  started = false;
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #unshown = [];
  #spans = [];
  #shownLength = 0;
  #tabStop = null; // a reply is one stop for Tab, and the arrow keys move within it

  constructor() {
    this.element.addEventListener("keydown", (event) => this.#move(event));
    this.element.addEventListener("focusin", ({ target }) => entriesOf.has(target) && this.#setTabStop(target));
  }

  /** Takes a choice of a chat's chunk, or of a completion's. */
  add({ delta, text, logprobs, finish_reason }) {
    const content = delta?.content ?? text ?? "";
    this.text += content;
    for (const entry of logprobs?.content ?? completionEntries(logprobs)) {
      this.#unshown.push(entry);
      if (!this.#unshown.some(isUnspelled)) this.#addSpan(this.#decoder.decode(bytesOf(entry), { stream: true }));
    }
    if (this.#unshown.some(isUnspelled)) this.#addSpan(this.text.slice(this.#shownLength));
    const last = this.#spans.at(-1);
    if (last) {
      // The token that ends a turn is scored, but is no part of the text.
      last.classList.toggle("end", finish_reason === "stop" && !this.text.endsWith(last.textContent));
    } else if (!this.#unshown.length) {
      if (delta?.reasoning_content) this.element.append(element("span", { className: "thinking" }, delta.reasoning_content));
      if (content) this.element.append(content);
    }
    this.started ||= Boolean(last || content || delta?.reasoning_content);
  }

  /** A reply may end in the middle of a character. */
  finish() {
    if (this.#unshown.length) this.#addSpan(this.#decoder.decode());
  }

  /** Tokens that share a character share a span, and the least likely of them colours it. */
  #addSpan(text) {
    if (!text) return;
    const entries = this.#unshown.splice(0);
    const span = element("span", { className: "token", tabIndex: -1 }, text);
    span.style.setProperty("--chance", Math.exp(Math.min(...entries.map(({ logprob }) => logprob))).toFixed(4));
    entriesOf.set(span, entries);
    this.#spans.push(span);
    this.#shownLength += text.length;
    this.element.append(span);
    if (!this.#tabStop) this.#setTabStop(span);
  }

  #setTabStop(span) {
    if (this.#tabStop) this.#tabStop.tabIndex = -1;
    this.#tabStop = span;
    span.tabIndex = 0;
  }

  #move(event) {
    const index = this.#spans.indexOf(event.target);
    if (index < 0 || !(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const next = this.#spans[MOVES[event.key](index, this.#spans.length)] ?? event.target;
    next.focus();
    describe(next);
  }
}

/** A completion's scores, in the shape of a chat's. */
function completionEntries(logprobs) {
  return (logprobs?.tokens ?? []).map((token, index) => ({
    token,
    logprob: logprobs.token_logprobs[index],
    top_logprobs: Object.entries(logprobs.top_logprobs?.[index] ?? {})
      .map(([token, logprob]) => ({ token, logprob }))
      .sort((a, b) => b.logprob - a.logprob),
  }));
}

const bytesOf = ({ bytes, token }) => (bytes ? new Uint8Array(bytes) : new TextEncoder().encode(token));

/** A completion gives no bytes for a token that holds part of a character. */
const isUnspelled = ({ bytes, token }) => !bytes && token.includes("\ufffd");

/** A token's whole characters as they are, and its other bytes as `\xe4`. */
function spelled(entry) {
  if (isUnspelled(entry)) return "(part of a character)";
  const bytes = bytesOf(entry);
  const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
  let text = "";
  for (let start = 0; start < bytes.length; ) {
    const length = 1 + [0xc0, 0xe0, 0xf0].filter((lead) => bytes[start] >= lead).length;
    try {
      text += strict.decode(bytes.subarray(start, start + length));
      start += length;
    } catch {
      text += `\\x${bytes[start++].toString(16)}`;
    }
  }
  return text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
}

function tableOf(chosen, heading, mostRows) {
  const isChosen = (entry) => entry.logprob === chosen.logprob && spelled(entry) === spelled(chosen);
  const top = (chosen.top_logprobs ?? []).slice(0, mostRows);
  const rows = (top.some(isChosen) ? top : [...top, chosen]).map((entry) => {
    const percent = 100 * Math.exp(entry.logprob);
    const made = row([spelled(entry), `${percent.toFixed(1)}%`, entry.logprob.toFixed(2)]);
    made.classList.toggle("chosen", isChosen(entry));
    made.style.setProperty("--share", `${percent.toFixed(1)}%`);
    return made;
  });
  return element("table", {}, row([heading, "Chance", "Log"], "th"), ...rows);
}

/** Opens a span's alternatives. Anything else closes them. */
function describe(span) {
  described?.removeAttribute("aria-describedby");
  const entries = entriesOf.get(span);
  described = entries ? span : null;
  tip.hidden = !entries;
  if (!entries) return;
  span.setAttribute("aria-describedby", tip.id);
  // It must fit above or below the token. Each table also has a heading, and may add the chosen token.
  const { top, bottom } = span.getBoundingClientRect();
  const room = Math.max(top, innerHeight - bottom) - 2 * ROW_PIXELS;
  const mostRows = Math.max(1, Math.floor(room / ROW_PIXELS / entries.length) - 2);
  const heading = (index) => (entries.length > 1 ? `Token ${index + 1} of ${entries.length}` : "Token");
  tip.replaceChildren(...entries.map((entry, index) => tableOf(entry, heading(index), mostRows)));
  placeTip();
}

function placeTip() {
  if (!described) return;
  const { top, bottom, left } = described.getBoundingClientRect();
  const fitsBelow = bottom + tip.offsetHeight + 16 < innerHeight;
  const width = document.documentElement.clientWidth;
  tip.style.top = `${fitsBelow ? bottom + 6 : Math.max(0, top - tip.offsetHeight - 6)}px`;
  tip.style.left = `${Math.max(8, Math.min(left - 16, width - tip.offsetWidth - 8))}px`;
}

// Not `pointerover`, which also fires when the keys scroll a reply under a pointer that is at rest.
let pointedAt = null;
document.addEventListener("pointermove", ({ target }) => {
  if (target !== pointedAt && (entriesOf.has(target) || described !== document.activeElement)) describe(target);
  pointedAt = target;
});
document.documentElement.addEventListener("pointerleave", () => described !== document.activeElement && describe(null));
document.addEventListener("focusin", ({ target }) => describe(target));
document.addEventListener("focusout", () => describe(null));
document.addEventListener("keydown", ({ key }) => key === "Escape" && describe(null));
document.addEventListener("scroll", placeTip, { capture: true });
addEventListener("resize", placeTip);
