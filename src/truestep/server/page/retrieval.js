// The playground's forms for embedders and rerankers.
import { fetchJson } from "./api.js";
import { $, count, element, figure, muted, row, waitingSign } from "./dom.js";
import { sum } from "./metrics.js";
import { chosenModel, waitingText } from "./models.js";

const SHOWN_VALUES = 4;

const linesOf = (field) => field.value.split("\n").filter((line) => line.trim());
const dot = (a, b) => sum(a.map((value, index) => value * b[index]));
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

/** `ask` takes the form's fields and a function that posts a body. It returns a table's rows and a footer's facts. */
function offer(form, path, ask) {
  const [button, result] = [$("button", form), $(".result", form)];
  let running = null;
  $("#model").addEventListener("change", () => {
    running?.abort();
    result.replaceChildren();
  });
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    button.ariaBusy = "true";
    const [model, started] = [chosenModel(), performance.now()];
    result.replaceChildren(waitingSign(waitingText(model)));
    try {
      const post = (body) => fetchJson(path, { model: model.id, ...body }, running.signal);
      const { rows, facts } = await ask(form.elements, post);
      const footer = [...facts, `${figure(performance.now() - started)} ms`].join(" · ");
      result.replaceChildren(element("table", {}, ...rows), muted(footer, "footer"));
    } catch (error) {
      if (!running.signal.aborted) result.replaceChildren(element("p", { className: "error" }, error.message));
    }
    running = button.ariaBusy = null;
  };
}

offer($("#embed"), "v1/embeddings", async ({ texts }, post) => {
  const input = linesOf(texts);
  const { data, model, usage } = await post({ input });
  const rows = data.map(({ index, embedding }) => {
    const start = embedding.slice(0, SHOWN_VALUES).map((value) => value.toFixed(3));
    const text = element("div", {}, input[index], muted(`[${start.join(", ")}, …]`, "small"));
    return row([text, cosine(data[0].embedding, embedding).toFixed(3)]);
  });
  return {
    rows: [row(["Text", "Cosine"], "th"), ...rows],
    facts: [model, count(data[0].embedding.length, "dimension"), count(usage.total_tokens, "token")],
  };
});

offer($("#rerank"), "v1/rerank", async ({ query, documents }, post) => {
  const texts = linesOf(documents);
  const { results, model, usage } = await post({ query: query.value, documents: texts, return_documents: false });
  const rows = results.map(({ index, relevance_score }) => row([texts[index], relevance_score.toFixed(4)]));
  return { rows: [row(["Document", "Score"], "th"), ...rows], facts: [model, count(usage.total_tokens, "token")] };
});
