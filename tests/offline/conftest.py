import json

import pytest

from tests.offline.stand_in import standing_in
from truestep.tools.cli.main import main


@pytest.fixture
def server():
    with standing_in() as server:
        yield server


class Job:
    """One input and one output file, and the command between them."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        texts = (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
        self.input.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")

    def arguments(self, *flags):
        return ["batch", str(self.input), "-o", str(self.output), *map(str, flags)]

    def run(self, *flags):
        return main(self.arguments(*flags))

    def rows(self):
        return [json.loads(row) for row in self.output.read_bytes().splitlines()]

    def answered(self):
        return sorted(row["custom_id"] for row in self.rows() if row["error"] is None)

    def errors(self):
        return sorted((row["error"]["line"], row["error"]["code"]) for row in self.rows() if row["error"])


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
