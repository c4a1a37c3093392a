"""Images as clients send them, and what transformers makes of the same."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from tests.support.vision import reference_inputs, reference_logprobs

CHAT = "/v1/chat/completions"
QUESTION = "What is this?"
RESPONSE = [500, 501, 502, 503]


def file_of(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image: Image.Image | bytes) -> str:
    data = image if isinstance(image, bytes) else file_of(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(*images: Image.Image | bytes | str, text: str = QUESTION) -> list[Any]:
    """One user message: the images, then the text. A string is sent as the URL."""
    urls = [image if isinstance(image, str) else data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def expected(folder: Path, images: Sequence[Image.Image], **options: Any) -> tuple[list[int], list[float]]:
    """The ids of `asking(*images)`, and the score of each token after the first, with RESPONSE appended."""
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": QUESTION}]
    inputs = reference_inputs(folder, [{"role": "user", "content": content}], images, **options)
    ids = inputs["input_ids"][0].tolist()
    table = reference_logprobs(folder, inputs, RESPONSE)
    return ids, [float(table[row, token]) for row, token in enumerate(ids[1:] + RESPONSE)]
