// The playground's choice of a model. Its task decides which form is shown. Only the user ever changes it.
import { $, element, setChildren, setText } from "./dom.js";
import { keep } from "./saved.js";

const TASKS = { generate: "Generation", embed: "Embedding", rerank: "Reranking" };
const select = $("#model");
const listeners = [];
let cards = [];
let reachable = true;
let chosen = keep("model", () => chosen);

// A gateway's replica that is another kind of server does not say.
const taskOf = (card) => card.task ?? "generate";
export const taskName = (card) => TASKS[taskOf(card)] ?? card.task;

/** The chosen model's entry of /v1/models, as it was last seen. */
export const chosenModel = () => chosen;

/** `listener` is called with that entry after each poll and each choice. */
export const watchModel = (listener) => listeners.push(listener);

/** What to say until a model's answer starts. */
export const waitingText = (card) => `${card.loaded === false ? "Loading" : "Waiting for"} ${card.id}`;

export function offerModels(listed, current) {
  [cards, reachable] = [listed, current];
  if (chosen) chosen = cards.find(({ id }) => id === chosen.id) ?? chosen;
  else chosen = cards.find((card) => taskOf(card) === "generate") ?? cards[0];
  show();
}

function show() {
  const gone = chosen && !cards.includes(chosen);
  const option = (card) => new Option(cards.includes(card) ? card.id : `${card.id} (unavailable)`, card.id);
  const byTask = Map.groupBy(gone ? [...cards, chosen] : cards, taskName);
  setChildren(select, [...byTask].map(([label, own]) => element("optgroup", { label }, ...own.map(option))));
  select.hidden = !chosen;
  if (chosen && select.value !== chosen.id) select.value = chosen.id;
  for (const part of document.querySelectorAll("[data-task]")) {
    part.hidden = !chosen || part.dataset.task !== taskOf(chosen);
  }
  setText($("#notice"), notice(gone));
  if (chosen) for (const listener of listeners) listener(chosen);
}

function notice(gone) {
  if (!reachable) return "The server cannot be reached. This page keeps trying.";
  if (!chosen) return "No model is being served now.";
  if (!gone) return "";
  return `${chosen.id} is not being served now. Wait for it to come back${cards.length ? ", or choose another model" : ""}.`;
}

select.onchange = () => {
  chosen = cards.find(({ id }) => id === select.value) ?? chosen;
  show();
};
