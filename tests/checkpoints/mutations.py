"""Random damage to a file. Each function returns the new bytes, and says what it did."""

import json
import random
from collections.abc import Iterator

ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1,
    3,
    0.5,
    10**5,
    2**40,
    1e300,
    float("nan"),
    "",
    "x",
    [],
    [0],
    ["x"],
    {},
]
TYPES = ["F32", "F16", "BF16", "I32", "I64", "U8", "F8_E4M3"]


def truncate(data: bytes, rng: random.Random) -> tuple[bytes, str]:
    """Short lengths are as likely as long ones, so that many cuts fall in the header."""
    kept = int((len(data.rstrip()) - 1) ** rng.random())
    length = rng.choice([kept, len(data.rstrip()) - 1 - kept])
    return data[:length], f"cut to {length} bytes"


def edit_json(data: bytes, rng: random.Random) -> tuple[bytes, str]:
    """Remove one value, or replace it with a near or an odd one."""
    document = json.loads(data)
    holder, key, path = rng.choice(list(_places(document, "")))
    old = holder[key]
    near = []
    if type(old) is int:
        near = [old - 1, old + 1, 2 * old, old // 2]
    elif isinstance(old, list):
        near = [old[1:], old + old[-1:], old[::-1]]
    elif old in TYPES:
        near = TYPES
    if rng.random() < 0.1:
        del holder[key]
        return json.dumps(document).encode(), f"{path} removed"
    holder[key] = rng.choice(near if near and rng.random() < 0.5 else ODD_VALUES)
    return json.dumps(document).encode(), f"{path} = {holder[key]!r:.60}"


def edit_safetensors_header(data: bytes, rng: random.Random) -> tuple[bytes, str]:
    end = 8 + int.from_bytes(data[:8], "little")
    header, what = edit_json(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:], what


def edit_gguf_header(data: bytes, rng: random.Random) -> tuple[bytes, str]:
    """Change one byte: most are keys, so half of the time take one that follows a key or a tensor's name."""
    end = data.rindex(b".weight", 0, 8192) + 40
    place = rng.randrange(end)
    if rng.random() < 0.5:
        after_names = [at for at in range(1, end) if data[at] < 32 and data[at - 4 : at].islower()]
        place = rng.choice(after_names) + rng.choice([0, 4, 5, 7, 12, 20, 24])
    value = rng.choice([0, 1, 2, 8, 128, 255, data[place] ^ 1])
    what = f"byte {place} = {value}, after {data[max(place - 32, 0) : place]!r}"
    return data[:place] + bytes([value]) + data[place + 1 :], what


def _places(value, path: str) -> Iterator[tuple]:
    keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    for key in keys:
        yield value, key, f"{path}/{key}"
        yield from _places(value[key], f"{path}/{key}")
