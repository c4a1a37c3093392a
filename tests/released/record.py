"""Records a release's surface in data/. Run it with that release, built, first on the path:

    PYTHONPATH=RELEASE/src python -m tests.released.record

data/ holds that of version 0.1.0, commit e3843b7. The TOML files and the batch's input are not generated.
"""

import json
import tempfile
from pathlib import Path

from tests.released import surface
from tests.support.vision import save_tiny_vlm

WHOLE_ROWS = 6


def write(name, described):
    lines = (f"{json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in sorted(described.items()))
    (surface.DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    write("exports", surface.exports())
    write("commands", surface.commands())
    with surface.fleet(save_tiny_vlm(folder / "model", "idefics3"), folder) as servers:
        write("routes", surface.routes(servers))
        write("metrics", surface.metrics(servers))
        (folder / "batch").mkdir()
        output = folder / "batch/out.jsonl"
        assert surface.run_batch(servers, surface.DATA / "batch-input.jsonl", output) == 0
    assert list(output.parent.iterdir()) == [output], "this release keeps side files: record them too"
    # Cut it as a kill would: in the middle of a row.
    rows = output.read_bytes().splitlines(keepends=True)
    (surface.DATA / "batch-output.jsonl").write_bytes(b"".join(rows[:WHOLE_ROWS]) + rows[WHOLE_ROWS][:60])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
