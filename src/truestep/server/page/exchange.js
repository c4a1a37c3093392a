// A message and its reply. It is either sent with later messages or marked as left out, never neither.
import { stream } from "./api.js";
import { count, element, figure, muted, waitingSign } from "./dom.js";
import { waitingText } from "./models.js";
import { ReplyView } from "./tokens.js";

export const picture = (src) => element("img", { src, alt: "An attached image" });

export class Exchange {
  #view = new ReplyView();
  #retry = element("button", { type: "button", className: "retry" }, "Retry");

  /**
   * `record` is all that is saved: the message's `text` and `images`, and once it has been sent, the `model`,
   * the stream's `choices`, and its `ending`, which is `{ facts }`, `{ error }`, or missing if it was stopped.
   */
  constructor(record, onRetry) {
    this.record = record;
    const message = element("div", { className: "turn user" }, ...record.images.map(picture), record.text);
    this.element = element("div", { className: "exchange" }, message, this.#view.element);
    this.#retry.onclick = () => onRetry(this);
    if (record.choices) {
      for (const choice of record.choices) this.#view.add(choice);
      this.#showEnding();
    }
  }

  /** A message that got no reply is left out, or its fault would spoil every later one. */
  get answered() {
    return Boolean(this.#view.text || this.record.ending?.facts);
  }

  get question() {
    const { text, images } = this.record;
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: images.length ? [...parts, { type: "text", text }] : text };
  }

  get answer() {
    return { role: "assistant", content: this.#view.text };
  }

  /** `growing` is called before each change to what is shown. */
  async run(model, path, body, signal, growing) {
    const { record } = this;
    Object.assign(record, { model: model.id, choices: [] });
    const sign = waitingSign(waitingText(model));
    this.#view.element.append(sign);
    const started = performance.now();
    let firstToken, usage, finishReason;
    try {
      for await (const chunk of stream(path, body, signal)) {
        record.model = chunk.model ?? record.model;
        usage = chunk.usage ?? usage;
        for (const choice of chunk.choices ?? []) {
          growing();
          finishReason = choice.finish_reason;
          record.choices.push(choice);
          this.#view.add(choice);
          if (this.#view.started) {
            firstToken ??= performance.now();
            sign.remove();
          }
        }
      }
      const facts = [
        usage && `${count(usage.completion_tokens, "token")} in ${figure((performance.now() - started) / 1000)} s`,
        usage && count(usage.prompt_tokens, "prompt token"),
        firstToken && `first token in ${figure(firstToken - started)} ms`,
        finishReason === "length" && "cut off at the token limit",
      ];
      record.ending = { facts: facts.filter(Boolean) };
    } catch (error) {
      if (!signal.aborted) record.ending = { error: error.message };
    }
    growing();
    sign.remove();
    this.#showEnding();
  }

  #showEnding() {
    const { model, ending } = this.record;
    this.#view.finish();
    const facts = ending?.facts ?? [ending ? "failed" : "stopped"];
    if (!this.answered) facts.push("this message is left out of the chat");
    this.element.classList.toggle("left-out", !this.answered);
    const error = ending?.error && element("div", { className: "error" }, ending.error);
    this.#view.element.append(element("footer", {}, error, muted([model, ...facts].join(" · "), "div")));
    if (!ending?.facts) this.#view.element.append(this.#retry);
  }
}
