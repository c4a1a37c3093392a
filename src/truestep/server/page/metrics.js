/** One reading of /metrics. A gateway has a series for each replica, so every figure is a sum over series. */
export class Reading {
  constructor(text, before) {
    this.seconds = performance.now() / 1000;
    this.values = new Map();
    for (const [, series, value] of text.matchAll(/^truestep:(\w+(?:\{.*\})?) (\S+)$/gm)) {
      this.values.set(series, Number(value));
    }
    this.before = { seconds: before?.seconds, values: before?.values ?? new Map() };
  }

  /** A gauge, or those of its series that have a label. */
  level(name, label = "") {
    return sum(this.#series(name).filter((key) => key.includes(label)).map((key) => this.values.get(key)));
  }

  /** A counter's growth since the reading before. A replica that has just joined or restarted adds none. */
  growth(name) {
    const grown = (key) => Math.max(0, this.values.get(key) - (this.before.values.get(key) ?? Infinity));
    return sum(this.#series(name).map(grown));
  }

  rate(name) {
    return this.before.seconds ? this.growth(name) / (this.seconds - this.before.seconds) : null;
  }

  /** The mean of what a histogram of seconds has observed since the reading before. */
  milliseconds(name) {
    const count = this.growth(`${name}_seconds_count`);
    return count ? (1000 * this.growth(`${name}_seconds_sum`)) / count : null;
  }

  percent(name, label) {
    return this.level(name) ? (100 * this.level(name, label)) / this.level(name) : null;
  }

  #series(name) {
    return [...this.values.keys()].filter((key) => key === name || key.startsWith(`${name}{`));
  }
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
