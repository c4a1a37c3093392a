// The page at /: it polls /metrics, /health and /v1/models, and shows what they say.
// None of those loads a model, or keeps one loaded.
import { fetchJson, request } from "./api.js";
import { Chart, RateChart } from "./chart.js";
import { $, count, element, figure, muted, pill, row, setChildren, setText } from "./dom.js";
import { Reading } from "./metrics.js";
import { offerModels, taskName } from "./models.js";
import "./playground.js";
import "./retrieval.js";

const POLL_MILLISECONDS = 1000;
const TONES = {
  good: ["live", "loaded"],
  warn: ["starting", "slow", "paused", "asleep"],
  "": ["unknown", "unloaded"],
};

const charts = [
  new RateChart("Throughput", "tokens/s", {
    generated: (reading) => reading.rates("generation_tokens_total"),
    prompt: (reading) => reading.rates("computed_prompt_tokens_total"),
  }),
  new Chart("Latency", "mean ms", {
    "between tokens": (reading) => reading.milliseconds("inter_token_latency"),
    "to first token": (reading) => reading.milliseconds("time_to_first_token"),
  }),
  new Chart("Queue", "sequences", {
    running: (reading) => reading.level("num_requests_running"),
    waiting: (reading) => reading.level("num_requests_waiting"),
  }),
  new Chart("Cache", "% of blocks", {
    "in use": (reading) => reading.percent("kv_cache_blocks", 'state="used"'),
    "kept for reuse": (reading) => reading.percent("kv_cache_blocks", 'state="cached"'),
  }),
];
$("#charts").append(...charts.map((chart) => chart.element));

const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "bad";

function stateOf(health) {
  if (!health.ok) return health.gateway ? "no live replica" : "stopped";
  if (health.models) return "live"; // each of several has a state of its own
  if (health.is_sleeping) return "asleep";
  return health.is_paused ? "paused" : "live";
}

/** `current` is false once the server has stopped answering: then nothing is known of its parts. */
function show({ health, cards }, current) {
  const state = current ? stateOf(health) : "unreachable";
  $("#state").className = `pill ${toneOf(state)}`;
  setText($("#state"), state);

  const models = cards.filter((card) => !card.parent && !card.alias_of);
  const serving = models.length > 1 ? count(models.length, "model") : (models[0]?.id ?? health.model);
  setText($("#serving"), [health.gateway && "gateway", serving].filter(Boolean).join(" · "));

  const showTable = (section, headings, members) => {
    const rows = members.map(({ name, detail, state, figures = [] }) => {
      const shown = current ? state : "unknown";
      const named = element("div", {}, name, detail && muted(detail, "small"));
      return row([named, pill(shown, toneOf(shown)), ...figures.map((value) => figure(current ? value : null))]);
    });
    section.hidden = !rows.length;
    setChildren($("table", section), [row(headings, "th"), ...rows]);
  };
  showTable($("#models"), ["Name", "State"], describeModels(health, models));
  showTable($("#replicas"), ["Address", "State", "In flight", "ms/token"], (health.replicas ?? []).map(describeReplica));
  const encoderHeadings = health.gateway ? ["Address", "State"] : ["Address", "State", "In flight"];
  showTable($("#encoders"), encoderHeadings, (health.encoders ?? []).map(describeEncoder));
  offerModels(cards, current);
}

/** A server's `/health` knows the models that are asleep or have stopped. A gateway's has only names. */
function describeModels(health, cards) {
  const stateOfCard = (card) => (card.loaded === false ? "unloaded" : "loaded");
  const listed = health.gateway ? cards.map((card) => ({ ...card, state: stateOfCard(card) })) : (health.models ?? []);
  return listed.map((model) => {
    const card = cards.find(({ id }) => id === model.id) ?? model;
    const context = card.max_model_len && count(card.max_model_len, "token");
    const detail = [taskName(card), card.takes_images && "images", context].filter(Boolean).join(" · ");
    return { name: model.id, detail, state: model.state };
  });
}

function describeReplica(replica) {
  const missed = replica.missed_updates?.length && `missed an update of ${replica.missed_updates.join(", ")}`;
  return {
    name: replica.url,
    detail: replica.problem || missed || replica.models.join(", "),
    state: replica.state,
    figures: [replica.in_flight, replica.seconds_per_token && 1000 * replica.seconds_per_token],
  };
}

const describeEncoder = (encoder) => ({
  name: encoder.url,
  detail: encoder.problem || encoder.model,
  state: encoder.state ?? (encoder.live ? "live" : "down"),
  figures: "in_flight" in encoder ? [encoder.in_flight] : [],
});

let reading = null;
let known = { health: {}, cards: [] };

async function poll() {
  // First, since it is the one that asks for the key. /health says less without it.
  const metrics = await request("metrics");
  reading = metrics.ok ? new Reading(await metrics.text(), reading) : null;
  const health = await (await request("health")).json();
  if (!("ok" in health)) throw new Error("a proxy has answered in the server's place");
  known = { health, cards: health.ok ? (await fetchJson("v1/models")).data : [] };
}

for (;;) {
  if (!document.hidden) {
    const current = await poll().then(() => true, () => false);
    if (!current) reading = null;
    show(known, current);
    for (const chart of charts) chart.add(reading);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
