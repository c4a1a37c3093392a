"""What the fuzz tests share. FUZZ_COUNT=500 makes a longer run, and FUZZ_SEED=7 another one."""

import os
import random
import traceback

from truestep import NumericalError

COUNT = int(os.environ.get("FUZZ_COUNT", 20))
SEED = os.environ.get("FUZZ_SEED", "0")


def survive(whole, mutations, use, refusal, count=COUNT):
    """`use` takes damaged bytes, and works or raises `refusal`. Some must be refused."""
    use(whole)
    faults, refusals = [], 0
    for trial in range(count):
        rng = random.Random(f"{SEED} {len(whole)} {trial}")
        damaged, what = mutations[trial % len(mutations)](whole, rng)
        print(what, flush=True)  # a sanitizer ends the process, so this is the only trace of the cause
        try:
            use(damaged)
        except NumericalError:  # a file that still holds together may give any values
            pass
        except refusal:
            refusals += 1
        except Exception:
            faults.append(f"{what}:\n{traceback.format_exc(-2)}")
    assert refusals and not faults, "\n".join(faults)


def scribble(data, rng):
    """Overwrite a few bytes, with the patterns of infinities, NaNs and extreme codes among them."""
    start = rng.randrange(len(data))
    noise = rng.choice([rng.randbytes, lambda size: b"\xff" * size, lambda size: b"\x00\x7c" * size, bytes])
    patch = noise(rng.choice([1, 4, 600]))[: len(data) - start]
    return data[:start] + patch + data[start + len(patch) :], f"{patch[:4]!r}, {len(patch)} bytes, at {start}"
