// A reply, token by token: each is coloured by its probability, and shows its alternatives on hover.
import { $, element, row } from "./dom.js";

const scoresOf = new WeakMap();

export class ReplyView {
  element = element("div", { className: "turn assistant" });
  text = "";
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #unshown = [];
  #last = null;

  add({ delta, logprobs, finish_reason }) {
    this.text += delta.content ?? "";
    for (const entry of logprobs?.content ?? []) this.#addToken(entry);
    if (this.#last) {
      // The token that ends a turn is scored, but is no part of the text.
      const ends = finish_reason === "stop" && !this.text.endsWith(this.#last.textContent);
      this.#last.classList.toggle("end", ends);
    } else if (!this.#unshown.length) {
      if (delta.reasoning_content) this.element.append(element("span", { className: "thinking" }, delta.reasoning_content));
      this.element.append(delta.content ?? "");
    }
  }

  /** Tokens that share a character share a span, and the least likely of them speaks for it. */
  #addToken(entry) {
    this.#unshown.push(entry);
    const text = entry.bytes ? this.#decoder.decode(new Uint8Array(entry.bytes), { stream: true }) : entry.token;
    if (!text) return;
    const [least] = this.#unshown.splice(0).sort((a, b) => a.logprob - b.logprob);
    this.#last = element("span", { className: "token" }, text);
    this.#last.style.setProperty("--chance", Math.exp(least.logprob).toFixed(4));
    scoresOf.set(this.#last, least);
    this.element.append(this.#last);
  }
}

function showAlternatives({ target, clientX }) {
  const tip = $("#alternatives");
  const chosen = scoresOf.get(target);
  tip.hidden = !chosen;
  if (!chosen) return;
  const isChosen = (entry) => entry.token === chosen.token && entry.logprob === chosen.logprob;
  const top = chosen.top_logprobs ?? [];
  const rows = (top.some(isChosen) ? top : [...top, chosen]).map((entry) => {
    const percent = 100 * Math.exp(entry.logprob);
    const made = row([visible(entry.token), `${percent.toFixed(1)}%`, entry.logprob.toFixed(2)]);
    made.classList.toggle("chosen", isChosen(entry));
    made.style.setProperty("--share", `${percent.toFixed(1)}%`);
    return made;
  });
  tip.replaceChildren(element("table", {}, row(["Token", "Chance", "Log"], "th"), ...rows));
  const { top: above, bottom: below } = target.getBoundingClientRect();
  const fitsBelow = below + tip.offsetHeight + 16 < innerHeight;
  tip.style.top = `${fitsBelow ? below + 6 : Math.max(0, above - tip.offsetHeight - 6)}px`;
  tip.style.left = `${Math.max(8, Math.min(clientX - 24, innerWidth - tip.offsetWidth - 8))}px`;
}

const visible = (token) => token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

document.addEventListener("pointerover", showAlternatives);
