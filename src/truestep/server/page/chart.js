import { element, figure, muted } from "./dom.js";
import { sum } from "./metrics.js";

const SECONDS = 60;
// A line is broken across a longer silence.
const GAP_SECONDS = 3;

/** The last minute of a few series. `series` maps each name to a function of a `Reading`. */
export class Chart {
  constructor(title, unit, series) {
    this.series = Object.entries(series).map(([name, read], index) => ({
      name,
      read,
      className: `series-${index}`,
      points: [],
      output: element("output", { ariaLabel: name, ariaLive: "off" }, "–"),
      area: svg("path", { class: `area series-${index}` }),
      line: svg("path", { class: `line series-${index}` }),
      dots: svg("path", { class: `line dots series-${index}` }),
    }));
    const plot = svg("svg", { viewBox: `0 0 ${SECONDS} 1`, preserveAspectRatio: "none", "aria-hidden": true });
    plot.append(
      svg("path", { class: "grid", d: [0, 0.5, 1].map((y) => `M0 ${y}H${SECONDS}`).join("") }),
      ...this.series.toReversed().flatMap(({ area, line, dots }) => [area, line, dots]),
    );
    const readings = this.series.map(({ name, className, output }) => element("div", { className }, output, muted(name)));
    this.ceiling = muted("");
    this.element = element(
      "section",
      { className: "card chart" },
      element("h2", {}, title, muted(unit)),
      element("div", { className: "readings" }, ...readings),
      element("div", { className: "axis" }, this.ceiling),
      plot,
      element("div", { className: "axis" }, muted(`${SECONDS} s ago`), muted("now")),
    );
  }

  /** Without a reading, time just moves on. */
  add(reading) {
    const now = performance.now() / 1000;
    for (const series of this.series) {
      series.points = series.points.filter(({ time }) => time > now - SECONDS);
      series.output.textContent = reading ? this.record(series, reading, now) : figure(null);
    }
    const top = roundUp(Math.max(1, ...this.series.flatMap(({ points }) => points.map(({ value }) => value ?? 0))));
    this.ceiling.textContent = figure(top);
    for (const { points, line, area, dots } of this.series) {
      const x = ({ time }) => SECONDS - (now - time);
      const through = (run) => run.map((point) => `L${x(point)} ${1 - point.value / top}`).join("");
      const runs = unbroken(points.filter(({ value }) => value !== null));
      const trace = (run) => `M${x(run[0])} ${1 - run[0].value / top}${through(run)}`;
      line.setAttribute("d", runs.map(trace).join(""));
      dots.setAttribute("d", runs.filter((run) => run.length === 1).map(trace).join(""));
      area.setAttribute("d", runs.map((run) => `M${x(run[0])} 1${through(run)}V1Z`).join(""));
    }
  }

  /** Adds a reading to a series, and returns the figure to show. */
  record({ read, points }, reading, now) {
    const value = read(reading);
    if (value != null) points.push({ time: now, value });
    return figure(points.at(-1)?.value);
  }
}

/** A chart of `Reading.rates`. A long step leaves a gap, which is filled in when the step ends. */
export class RateChart extends Chart {
  record({ read, points }, reading, now) {
    const rates = read(reading);
    if (!rates) return figure(null);
    const total = sum(rates.map(({ value }) => value));
    const previous = points.findLast(({ value }) => value !== null);
    if (!total && reading.midStep) {
      points.push({ time: now, value: null, byEngine: new Map() });
      return previous?.ofLongStep ? figure(previous.value) : "…"; // a long prompt takes one such step after another
    }
    const ofLongStep = points.at(-1)?.value === null && total > 0;
    for (const { engine, value, seconds } of rates) {
      // A point stands for the second before it, so it counts if the step took most of that.
      for (const point of points.filter(({ time }) => time > now - seconds + 0.5)) {
        // Engines work side by side, but one engine's steps follow each other, so their rates do not add up.
        point.byEngine.set(engine, Math.max(point.byEngine.get(engine) ?? 0, value));
        point.value = sum([...point.byEngine.values()]);
      }
    }
    const byEngine = new Map(rates.map(({ engine, value }) => [engine, value]));
    points.push({ time: now, value: total, byEngine, ofLongStep });
    return figure(total);
  }
}

function unbroken(points) {
  const runs = [];
  points.forEach((point, index) => {
    if (!index || point.time - points[index - 1].time > GAP_SECONDS) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value);
}

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}
