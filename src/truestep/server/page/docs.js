// The page at /docs: the server's OpenAPI document, as requests to copy and tables of fields.
import { fetchJson } from "./api.js";
import { commandFor } from "./command.js";
import { $, element, muted, pill, row } from "./dom.js";

const MEDIA = { "text/event-stream": "Each event of a stream", "application/x-ndjson": "Each line of a stream" };
let schemas = {};

const code = (text, className = "") => element("code", { className }, text);
const nameOf = (schema) => schema.$ref.split("/").at(-1);

/** Text in which `backticks` mark code. */
const prose = (text = "") => element("p", {}, ...text.split("`").map((part, index) => (index % 2 ? code(part) : part)));

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema);
  const members = schema.anyOf ?? schema.oneOf;
  if (members) return members.map(typeOf).join(" | ");
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).map((x) => JSON.stringify(x)).join(" | ");
  if (schema.type === "array") return `[${schema.prefixItems?.map(typeOf).join(", ") ?? typeOf(schema.items ?? {})}]`;
  if (schema.type === "object" && schema.additionalProperties instanceof Object) return `{key: ${typeOf(schema.additionalProperties)}}`;
  return schema.type ?? "any";
}

/** The names of the objects that a type is made of. */
function objectsIn(schema) {
  if (schema.$ref) return [nameOf(schema)];
  const parts = [...(schema.anyOf ?? schema.oneOf ?? []), schema.items, schema.additionalProperties];
  return [...new Set(parts.filter((part) => part instanceof Object).flatMap(objectsIn))];
}

/** Its content is made when it is opened, so a type that contains itself does no harm. */
function folded(summary, make) {
  const details = element("details", {}, element("summary", {}, summary));
  details.addEventListener("toggle", () => details.append(...make()), { once: true });
  return details;
}

function fieldsOf(name) {
  const { properties = {}, required = [] } = schemas[name];
  const shown = Object.entries(properties).filter(([, field]) => !field["x-idle"]);
  shown.sort(([a], [b]) => required.includes(b) - required.includes(a));
  const rows = shown.map(([key, field]) => {
    const optional = !required.includes(key);
    // Null adds nothing to that.
    if (optional && field.anyOf) field = { ...field, anyOf: field.anyOf.filter((x) => x.type !== "null") };
    const note = optional && (field.default == null ? "optional" : `default ${JSON.stringify(field.default)}`);
    const parts = objectsIn(field).map((part) => folded(muted(part), () => fieldsOf(part)));
    return row([
      element("div", {}, code(key), note && muted(note, "small")),
      element("div", {}, code(typeOf(field), "type"), prose(field.description), ...parts),
    ]);
  });
  const idle = Map.groupBy(Object.keys(properties).filter((key) => properties[key]["x-idle"]), (key) => properties[key].description);
  for (const [why, keys] of idle) rows.push(row([muted(why), code(keys.join(", "))]));
  return [element("table", {}, ...rows)];
}

function shapeOf(schema = {}) {
  const parts = objectsIn(schema).map((part) => folded(muted(part), () => fieldsOf(part)));
  return schema.$ref ? fieldsOf(nameOf(schema)) : [code(typeOf(schema), "type"), ...parts];
}

function copyable(command) {
  const text = element("pre", {}, command);
  const button = element("button", { type: "button", ariaLive: "polite" }, "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(text);
    // Without HTTPS there is no `navigator.clipboard`, and most servers on a network have none.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  return element("div", { className: "command" }, button, text);
}

function parametersOf({ parameters }) {
  const rows = parameters.filter((parameter) => parameter.in === "query").map(({ name, description, schema }) =>
    row([code(name), element("div", {}, code(typeOf(schema), "type"), prose(description))]),
  );
  return rows.length > 0 && folded("Query", () => [element("table", {}, ...rows)]);
}

function describe(route, models) {
  const { id, method, path, operation } = route;
  const body = operation.requestBody?.content["application/json"]?.schema;
  const { note } = operation["x-example"];
  const { 200: success, ...failures } = operation.responses;
  const replies = Object.entries(success.content ?? {}).map(([media, { schema }]) =>
    folded(MEDIA[media] ?? `Reply (${media})`, () => shapeOf(schema)),
  );
  const statuses = Object.entries(failures).map(([status, failure]) => row([code(status), prose(failure.description)]));
  const failureShape = Object.values(failures)[0]?.content["application/json"].schema;
  return element(
    "section",
    { id, className: "card" },
    element("h3", {}, pill(method, method === "GET" ? "good" : "warn"), " ", code(path)),
    prose(operation.description),
    note && prose(note),
    copyable(commandFor(route, models)),
    parametersOf(operation),
    body && folded("Body", () => shapeOf(body)),
    ...replies,
    failureShape && folded("Errors", () => [element("table", {}, ...statuses), ...shapeOf(failureShape)]),
  );
}

async function show() {
  // The models need the key, which this page does not ask for.
  const [api, listed] = await Promise.all([fetchJson("openapi.json"), fetchJson("v1/models").catch(() => null)]);
  schemas = api.components.schemas;
  const routes = Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ id: method + path, method: method.toUpperCase(), path, operation })),
  );
  const rules = api.info.description.split("\n\n").map(prose);
  $("main").append(element("section", { className: "card" }, element("h2", {}, "Every route"), ...rules));
  for (const [job, own] of Map.groupBy(routes, ({ operation }) => operation.tags[0])) {
    const links = own.map(({ id, method, path }) => element("a", { href: `#${id}` }, code(method), code(path)));
    $("nav").append(element("div", {}, element("b", {}, job), ...links));
    $("main").append(element("h2", { className: "job" }, job), ...own.map((route) => describe(route, listed?.data)));
  }
  document.getElementById(decodeURIComponent(location.hash.slice(1)))?.scrollIntoView();
}

show().catch((error) => $("main").append(element("p", { className: "error" }, error.message)));
