// What the playground keeps until its tab closes, through a reload or a visit to the API reference.
import { $ } from "./dom.js";

const STORED = "truestep-playground";
const before = JSON.parse(sessionStorage.getItem(STORED)) ?? {};
const readers = {};

/** Saves what `read` returns whenever the page is left. Returns what was saved last time, if anything. */
export function keep(name, read) {
  readers[name] = read;
  return before[name];
}

/** False if the browser has no room for it, as with large images. */
function save() {
  const state = Object.fromEntries(Object.entries(readers).map(([name, read]) => [name, read()]));
  sessionStorage.removeItem(STORED);
  try {
    sessionStorage.setItem(STORED, JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}

const fields = () => [...document.querySelectorAll("#playground form [name]")];
const typed = keep("fields", () => Object.fromEntries(fields().map(({ name, value }) => [name, value])));
for (const field of fields()) field.value = typed?.[field.name] ?? field.value;

addEventListener("pagehide", save);
addEventListener("beforeunload", (event) => {
  if (!save()) event.preventDefault(); // the browser asks first
});
$("#reference").onclick = ({ target }) => {
  target.target = save() ? "" : "_blank";
};
