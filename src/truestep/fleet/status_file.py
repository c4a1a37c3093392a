"""Telling a supervising job, through a JSON file, that no server is left."""

import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path


def mark_stopped(path: Path) -> None:
    """Set `is_running` to false, and keep the other keys. A reader sees the old file or the new one.

    Raises OSError or ValueError, and then leaves the file as it was.
    """
    path = path.resolve()  # a link stays a link
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        data = b""
    status = json.loads(data) if data.strip() else {}
    if not isinstance(status, dict):
        raise ValueError("it does not hold a JSON object")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(json.dumps(status | {"is_running": False}, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
