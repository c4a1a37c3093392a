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
