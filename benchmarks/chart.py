"""Draw the JSON of `truestep bench` as an SVG: a row for each workload, and a column for each file.

python benchmarks/chart.py 16-bit=f16.json 8-bit=int8.json --output chart.svg
"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # one workload's entry in a file
Columns = dict[str, dict[str, Result]]  # by the file's label, then by workload

MARGIN, LABEL_WIDTH, VALUE_WIDTH, RATIO_WIDTH, GUTTER = 20, 130, 42, 64, 14
BAR_HEIGHT, BAR_PITCH, ROW_PADDING = 13, 17, 11
COLOURS = ("#2f81f7", "#8c959f", "#d4923a", "#3fa58b", "#a67be0", "#d9707a")
UNITS = {"input": "prompt tokens/s", "output": "output tokens/s", "scored": "scored tokens/s"}

# The chart has its own background, since a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 12px system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif; fill: #1f2328 }
.strong { font-size: 14px; font-weight: 600 }
.faint { fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 }
line { stroke: #d1d9e0 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .faint { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d }
  line { stroke: #3d444d }
}
"""


def text(x: float, y: float, content: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}" text-anchor="{anchor}">{escape(content)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{BAR_HEIGHT}" rx="2" fill="{colour}"/>'


class Chart:
    def __init__(self, columns: Columns, title: str) -> None:
        self.columns = columns
        self.title = title
        results = [result for column in columns.values() for result in column.values()]
        self.workloads = {result["workload"]["name"]: result["workload"] for result in results}
        servers = dict.fromkeys(entry["server"] for result in results for entry in result["figures"])
        self.colours = {server: COLOURS[i % len(COLOURS)] for i, server in enumerate(servers)}
        self.has_ratios = any(result["ratio"] for result in results)
        self.column_width = max(240, 720 // len(columns))
        self.width = 2 * MARGIN + LABEL_WIDTH + len(columns) * self.column_width - GUTTER
        self.row_height = max(2, *(len(r["figures"]) for r in results)) * BAR_PITCH + 2 * ROW_PADDING

    def svg(self) -> str:
        top = 100
        parts = list(self._heading(top))
        for name in self.workloads:
            parts += self._row(name, top)
            top += self.row_height
        note = "Longer is faster; each row has its own scale."
        if self.has_ratios:
            note += f" × is {next(iter(self.colours))} against the best other server in the same round."
        parts += [self._rule(top), text(MARGIN, top + 22, note, "faint")]
        width, height = self.width, top + 38
        size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        opening = [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
            f"<title>{escape(self.title)}</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8"/>',
        ]
        return "\n".join([*opening, *parts, "</svg>\n"])

    def _heading(self, bottom: int) -> Iterator[str]:
        yield text(MARGIN, 32, self.title, "strong")
        x = MARGIN
        for server, colour in self.colours.items():
            yield bar(x, 44, BAR_HEIGHT, colour)
            yield text(x + BAR_HEIGHT + 6, 55, server)
            x += 36 + 7 * len(server)
        for index, label in enumerate(self.columns):
            yield text(self._left(index), bottom - 10, label, "strong")

    def _row(self, name: str, top: int) -> Iterator[str]:
        middle = top + self.row_height / 2
        yield self._rule(top)
        yield text(MARGIN, middle - 3, name, "strong")
        yield text(MARGIN, middle + 13, UNITS[self.workloads[name]["counts"]], "faint")
        cells = {i: column[name] for i, column in enumerate(self.columns.values()) if name in column}
        speeds = [entry["tokens_per_second"] or 0 for cell in cells.values() for entry in cell["figures"]]
        for index, result in cells.items():
            yield from self._cell(result, self._left(index), middle, max(speeds))

    def _cell(self, result: Result, left: int, middle: float, fastest: float) -> Iterator[str]:
        if result["ratio"]:
            yield text(left, middle + 5, f"{result['ratio']:.2f}×", "strong")
        left += RATIO_WIDTH
        room = self.column_width - GUTTER - RATIO_WIDTH - VALUE_WIDTH
        y = middle - (len(result["figures"]) * BAR_PITCH - (BAR_PITCH - BAR_HEIGHT)) / 2
        for entry in result["figures"]:
            if speed := entry["tokens_per_second"]:
                width = max(1, room * speed / fastest)
                yield bar(left, y, width, self.colours[entry["server"]])
                yield text(left + width + 5, y + 11, f"{speed:,.{1 if speed < 100 else 0}f}")
            else:
                yield text(left, y + 11, f"{entry['server']}: no result", "faint")
            y += BAR_PITCH

    def _left(self, column: int) -> int:
        return MARGIN + LABEL_WIDTH + column * self.column_width

    def _rule(self, y: int) -> str:
        return f'<line x1="{MARGIN}" x2="{self.width - MARGIN}" y1="{y}.5" y2="{y}.5"/>'


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "files", nargs="+", metavar="[LABEL=]FILE", help="files with one label share a column"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="SVG")
    parser.add_argument("--title", default="Throughput")
    args = parser.parse_args(arguments)
    columns: Columns = {}
    for spec in args.files:
        label, _, path = spec.rpartition("=")
        try:
            results = {r["workload"]["name"]: r for r in json.loads(Path(path).read_bytes())["results"]}
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot read {path} as the JSON of truestep bench: {error}")
        if not results:
            parser.error(f"{path} holds no results")
        columns.setdefault(label or Path(path).stem, {}).update(results)
    args.output.write_text(Chart(columns, args.title).svg(), encoding="utf-8")


if __name__ == "__main__":
    main()
