export const $ = (selector, root = document) => root.querySelector(selector);

/** A new element. Strings among its children become text, never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export const muted = (text, tag = "span") => element(tag, { className: "muted" }, text);

export const pill = (text, tone = "") => element("span", { className: `pill ${tone}` }, text);

export const row = (cells, tag = "td") => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));

/** Three figures or so: 0.25, 12.5, 1,250. */
export function figure(value) {
  const maximumFractionDigits = value >= 100 ? 0 : value >= 1 ? 1 : 2;
  return value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits });
}

export const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Only if it differs, since a screen reader says each change. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Only if they differ, since replacing them drops a selection and closes an open list. */
export function setChildren(target, children) {
  const same = (child, index) => child.isEqualNode(target.children[index]);
  if (children.length !== target.children.length || !children.every(same)) target.replaceChildren(...children);
}

/** A sign that an answer is coming, which counts the seconds for as long as it is on the page. */
export function waitingSign(text) {
  const clock = element("span", { ariaHidden: "true" });
  const sign = element("div", { className: "waiting muted" }, text, clock);
  const started = performance.now();
  const timer = setInterval(() => {
    clock.textContent = ` ${Math.round((performance.now() - started) / 1000)} s`;
    if (!sign.isConnected) clearInterval(timer);
  }, 1000);
  return sign;
}
