// A route's example, as a curl command for the server that sent this page.
const WIDTH = 72;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** JSON with a space after each separator, on one line. */
function inline(value) {
  if (Array.isArray(value)) return `[${value.map(inline).join(", ")}]`;
  return value instanceof Object ? `{${fieldsOf(value).join(", ")}}` : JSON.stringify(value);
}

const fieldsOf = (object) => Object.entries(object).map(([key, value]) => `${JSON.stringify(key)}: ${inline(value)}`);

const laidOut = (body) => (inline(body).length <= WIDTH ? inline(body) : `{\n    ${fieldsOf(body).join(",\n    ")}\n  }`);

/** `models` are the entries of /v1/models, if they are known. What is not known is left to a shell variable. */
export function commandFor({ method, path, operation }, models = []) {
  const { body, task, images, query, file } = operation["x-example"];
  const ofTask = models.filter((card) => (card.task ?? "generate") === task);
  const model = (ofTask.find((card) => images && card.takes_images) ?? ofTask[0])?.id;
  const parameters = new URLSearchParams(query);
  // Not every route has a field for the model, so it is named only where there is a choice.
  const several = models.filter((card) => !card.parent && !card.alias_of).length > 1;
  if (model && several && !body && !path.includes("{model}")) parameters.set("model", model);
  const named = model && several ? { model, ...body } : body;

  const filled = path.replace(/\{(\w+)\}/g, (_, name) =>
    name === "model" && model ? model.split("/").map(encodeURIComponent).join("/") : `$${name.toUpperCase()}`,
  );
  const url = new URL(".", location).href + filled.slice(1) + (parameters.size ? `?${parameters}` : "");
  const implied = method === (body || file ? "POST" : "GET");
  return [
    `curl ${implied ? "" : `-X ${method} `}"${url}"`,
    operation.security.length && '-H "Authorization: Bearer $TRUESTEP_API_KEY"',
    body && `-H "Content-Type: application/json"`,
    body && `-d ${quoted(laidOut(named))}`,
    file && `-H "Content-Type: application/octet-stream"`,
    file && `--data-binary @${file}`,
  ].filter(Boolean).join(" \\\n  ");
}
