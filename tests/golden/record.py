"""Runs the golden cases, says which results changed, and records them with the arithmetic's version.

New cases are recorded under the current version. A changed result needs --raise or --amend.
"""

import argparse
import hashlib
import json
import re
import sys
from pathlib import Path

from tests.golden.cases import GROUPS, run_case

HASHES = Path(__file__).parent / "hashes"
VERSION_FILE = Path(__file__).parents[2] / "src/truestep/version.py"
VERSION_LINE = re.compile(r'ARITHMETIC_VERSION = "(\d+)-\w+"')


def read(group):
    """`sealed` hashes are in the version's digest. `added` ones came later, and join it at a change."""
    return json.loads((HASHES / f"{group}.json").read_text())


def recorded(group):
    stored = read(group)
    return stored["sealed"] | stored["added"]


def digest():
    sealed = {group: read(group)["sealed"] for group in GROUPS}
    return hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()[:8]


def record(results, step):
    """`results` are hashes by group. `step` is added to the version's number; None refuses a change."""
    changed = False
    for group, new in results.items():
        old = recorded(group)
        for key in sorted(old | new):
            if old.get(key) != new.get(key):
                print(f"{'new' if key not in old else 'changed' if key in new else 'gone':8}{group}: {key}")
                changed |= key in old
    if changed and step is None:
        sys.exit(
            "Nothing was recorded. If these changes are meant, use --raise, or --amend before a release."
        )
    # A change that no case showed needs a new version too, so --raise always gives one.
    if not changed and not step:
        for group, new in results.items():
            sealed = read(group)["sealed"]
            _write(group, sealed, {key: new[key] for key in new.keys() - sealed.keys()})
        print("No result changed, so the version stays.")
        return
    for group in GROUPS:
        _write(group, results[group] if group in results else recorded(group), {})
    source = VERSION_FILE.read_text()
    line = f'ARITHMETIC_VERSION = "{int(VERSION_LINE.search(source)[1]) + step}-{digest()}"'
    VERSION_FILE.write_text(VERSION_LINE.sub(line, source))
    print(line)


def _write(group, sealed, added):
    text = json.dumps({"sealed": sealed, "added": added}, indent=1, sort_keys=True)
    (HASHES / f"{group}.json").write_text(text + "\n")


def main():
    parser = argparse.ArgumentParser("python -m tests.golden.record", description=__doc__)
    parser.add_argument("--only", choices=GROUPS, help="run one group, and keep the other's hashes")
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--raise", dest="step", action="store_const", const=1, help="take the next number")
    change.add_argument(
        "--amend", dest="step", action="store_const", const=0, help="keep an unreleased number"
    )
    options = parser.parse_args()
    results = {group: {} for group in GROUPS if options.only in (None, group)}
    for group, hashes in results.items():
        for name in GROUPS[group]:
            hashes |= run_case(group, name)
    record(results, options.step)


if __name__ == "__main__":
    main()
