"""The CPU time of a build from source, in turn with another revision's.

python benchmarks/build_time.py [REVISION] [--rounds N]

Each is pip's build of a fresh copy, with its default settings. This checkout is built at HEAD, and then once
more in the same folder, which should compile nothing.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def export(revision: str, folder: Path) -> None:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def build(folder: Path) -> tuple[float, int]:
    """CPU seconds, and the number of files compiled."""
    environment = {name: value for name, value in os.environ.items() if name != "TRUESTEP_BUILD_ISAS"}
    command = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps", "--wheel-dir", "dist", "."]
    before = children_seconds()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return children_seconds() - before, (done.stdout + done.stderr).count("Building CXX object")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="e3843b7", help="the baseline; 0.1.0 by default")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            theirs, ours = Path(folder, "theirs"), Path(folder, "ours")
            export(args.revision, theirs)
            export("HEAD", ours)
            baseline, _ = build(theirs)
            first, _ = build(ours)
            again, compiled = build(ours)
        print(f"{args.revision}: {baseline:.1f} s, HEAD: {first:.1f} s, ratio {first / baseline:.2f}")
        print(f"HEAD again: {again:.1f} s, {compiled} files compiled")


if __name__ == "__main__":
    main()
