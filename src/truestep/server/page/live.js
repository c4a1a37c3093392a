// The page at /: it polls /metrics, /health and /v1/models, and shows what they say.
import { request } from "./api.js";
import { Chart } from "./chart.js";
import { $, element, figure, muted, pill, row } from "./dom.js";
import { Reading } from "./metrics.js";
import { offerModels } from "./playground.js";

const POLL_MILLISECONDS = 1000;
const TONES = { live: "good", starting: "warn", slow: "warn" };

const charts = [
  new Chart("Throughput", "tokens/s", {
    generated: (reading) => reading.rate("generation_tokens_total"),
    prompt: (reading) => reading.rate("prompt_tokens_total"),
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

function showState(text, tone) {
  $("#state").className = `pill ${tone}`;
  if ($("#state").textContent !== text) $("#state").textContent = text; // a screen reader says each change
}

function showHealth(health) {
  showState(health.ok ? "live" : health.gateway ? "no live replica" : "stopped", health.ok ? "good" : "bad");
  $("#serving").textContent = health.gateway ? ["gateway", ...(health.models ?? [])].join(" · ") : health.model;
  showMembers($("#replicas"), health.replicas, {
    "In flight": (replica) => figure(replica.in_flight),
    "ms/token": (replica) => figure(replica.seconds_per_token && 1000 * replica.seconds_per_token),
  });
  showMembers($("#encoders"), health.encoders, health.gateway ? {} : { "In flight": (encoder) => figure(encoder.in_flight) });
}

function showMembers(section, members = [], columns) {
  section.hidden = !members.length;
  const rows = members.map((member) => {
    const state = member.state ?? (member.live ? "live" : "down");
    const missed = member.missed_updates?.length && `missed an update of ${member.missed_updates.join(", ")}`;
    const detail = member.problem || missed || member.models?.join(", ") || member.model;
    const name = element("div", {}, member.url, detail && muted(detail, "small"));
    return row([name, pill(state, TONES[state] ?? "bad"), ...Object.values(columns).map((read) => read(member))]);
  });
  $("table", section).replaceChildren(row(["Address", "State", ...Object.keys(columns)], "th"), ...rows);
}

let reading = null;

async function poll() {
  // First, since it is the one that asks for the key. /health says less without it.
  const metrics = await request("metrics");
  reading = metrics.ok ? new Reading(await metrics.text(), reading) : null;
  const health = await (await request("health")).json();
  showHealth(health);
  if (health.ok) offerModels((await (await request("v1/models")).json()).data.map((card) => card.id));
}

for (;;) {
  if (!document.hidden) {
    await poll().catch(() => {
      reading = null;
      showState("unreachable", "bad");
    });
    for (const chart of charts) chart.add(reading);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
