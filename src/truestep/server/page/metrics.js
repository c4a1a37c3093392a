/** One reading of /metrics. A gateway has a series for each replica, so every figure is a sum over series. */
export class Reading {
  constructor(text, before) {
    this.seconds = performance.now() / 1000;
    this.values = new Map();
    for (const [, series, value] of text.matchAll(/^truestep:(\w+(?:\{.*\})?) (\S+)$/gm)) {
      this.values.set(series, Number(value));
    }
    this.engines = new Set(this.#series("num_requests_running").map(engineOf));
    this.before = { seconds: before?.seconds, values: before?.values ?? new Map(), engines: before?.engines };
  }

  /** A gauge, or those of its series that have a label. */
  level(name, label = "") {
    return sum(this.#series(name).filter((key) => key.includes(label)).map((key) => this.values.get(key)));
  }

  /** A counter's growth since the reading before. */
  growth(name) {
    return sum(this.#series(name).map((key) => this.#grown(key)));
  }

  /**
   * A counter of tokens, as each engine's rate and the seconds that it held for. Tokens are counted when
   * their step ends, so those of a step that outlasts several readings belong to all of its time.
   */
  rates(name) {
    if (!this.before.seconds) return null;
    const forward = new Map(this.#forward().map((key) => [engineOf(key), this.#grown(key)]));
    return this.#series(name).map((key) => {
      const seconds = Math.max(this.seconds - this.before.seconds, forward.get(engineOf(key)) ?? 0);
      return { engine: engineOf(key), value: this.#grown(key) / seconds, seconds };
    });
  }

  /** Whether an engine is at work, but has ended no step since the reading before. */
  get midStep() {
    const stepped = new Set(this.#forward().filter((key) => this.#grown(key)).map(engineOf));
    return this.#series("num_requests_running").some((key) => this.values.get(key) && !stepped.has(engineOf(key)));
  }

  /** The mean of what a histogram of seconds has observed since the reading before. */
  milliseconds(name) {
    const count = this.growth(`${name}_seconds_count`);
    return count ? (1000 * this.growth(`${name}_seconds_sum`)) / count : null;
  }

  percent(name, label) {
    return this.level(name) ? (100 * this.level(name, label)) / this.level(name) : null;
  }

  /** A known engine's new series starts from 0. A replica that has just joined or restarted adds nothing. */
  #grown(key) {
    const before = this.before.values.get(key) ?? (this.before.engines?.has(engineOf(key)) ? 0 : Infinity);
    return Math.max(0, this.values.get(key) - before);
  }

  #forward() {
    return this.#series("stage_seconds_sum").filter((key) => key.includes('stage="forward"'));
  }

  #series(name) {
    return [...this.values.keys()].filter((key) => key === name || key.startsWith(`${name}{`));
  }
}

/** The labels that tell a series' replica and model. */
const engineOf = (key) => key.match(/\b(backend|model_name)="(\\.|[^"\\])*"/g)?.sort().join() ?? "";

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
