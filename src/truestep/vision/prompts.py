"""Prompts with images, equal to those of the checkpoint's transformers processor."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.config import Limits
from truestep.errors import CheckpointError, ConfigError, InvalidRequestError
from truestep.images import Image, PlacedImage, Prompt
from truestep.text.chat import Message
from truestep.text.tokenizer import Tokenizer
from truestep.vision import pictures
from truestep.vision.layouts import LAYOUTS, Layout, Options

# Files whose content is remembered, at about 300 bytes each.
MEMO_FILES = 4096
_SIZE_OPTIONS = ("size", "min_pixels", "max_pixels", "max_soft_tokens")


class _Content(NamedTuple):
    width: int
    height: int
    digest: str  # of the upright RGB pixels

    @classmethod
    def of(cls, picture: Any) -> "_Content":
        return cls(picture.width, picture.height, hashlib.sha256(picture.tobytes()).hexdigest())

    def image(self, data: bytes, options: Options) -> Image:
        key = hashlib.sha256(json.dumps([self, options], sort_keys=True).encode()).hexdigest()
        return Image(data=data, width=self.width, height=self.height, options=options, key=key)


class ImagePrompts:
    """Checks images and makes room for them in prompts. Any number of threads may share one."""

    def __init__(
        self,
        processor: Any,
        layout: Layout,
        tokenizer: Tokenizer,
        *,
        placeholder: int,
        chat_template: str | None,
        defaults: Options,
        limits: Limits,
        step_tokens: int | None = None,
    ) -> None:
        """`step_tokens` is the most that a step of the decoder takes."""
        self._processor = processor
        self._layout = layout
        self._tokenizer = tokenizer
        self._placeholder = placeholder
        self._placeholder_text = tokenizer.token_text(placeholder)
        self._marker = placeholder if layout.marker is None else layout.marker
        self._step_tokens = step_tokens
        self._chat_template = chat_template
        self._max_pixels, self._max_patches = limits.max_image_pixels, limits.max_image_patches
        self._memo: OrderedDict[bytes, _Content] = OrderedDict()
        self._memo_lock = threading.Lock()
        self._defaults = layout.defaults
        try:
            self._defaults = self.options(defaults)
        except InvalidRequestError as error:
            raise ConfigError(f"--mm-processor-kwargs: {error}") from None

    @classmethod
    def load(
        cls,
        folder: Path,
        model_config: Any,
        tokenizer: Tokenizer,
        defaults: Options,
        limits: Limits,
        chat_template: str | None = None,
        step_tokens: int | None = None,
    ) -> "ImagePrompts":
        """`model_config` is transformers' config of the whole model, not only of its decoder."""
        import transformers

        if model_config.model_type not in LAYOUTS:
            raise CheckpointError(f"images are not supported for model_type {model_config.model_type!r}")
        placeholder = model_config.image_token_id
        if not tokenizer.stands_alone(tokenizer.token_text(placeholder)):
            raise CheckpointError(f"image_token_id {placeholder} is not a special token of the tokenizer")
        processor_name, make_layout = LAYOUTS[model_config.model_type]
        try:
            # The whole processor would need torchvision, for videos.
            processor = getattr(transformers, processor_name).from_pretrained(folder, local_files_only=True)
            settings, _ = transformers.ProcessorMixin.get_processor_dict(folder, local_files_only=True)
            layout = make_layout(processor, model_config, tokenizer)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise CheckpointError(f"cannot load an image processor from {folder}: {error}") from error
        template = chat_template or settings.get("chat_template")
        return cls(
            processor,
            layout,
            tokenizer,
            placeholder=placeholder,
            chat_template=template.get("default") if isinstance(template, dict) else template,
            defaults=defaults,
            limits=limits,
            step_tokens=step_tokens,
        )

    @property
    def chat_template(self) -> str | None:
        return self._chat_template or self._tokenizer.chat_template

    @property
    def fingerprint(self) -> str:
        """Of the checkpoint's settings for images, and its processor's chat template."""
        settings = json.dumps([json.loads(self._processor.to_json_string()), self._chat_template])
        return hashlib.sha256(settings.encode()).hexdigest()[:8]

    def options(self, mm_processor_kwargs: Options | None = None) -> Options:
        """Every option's value, as JSON data. Given its own result, it returns the same on any server."""
        changes = {} if mm_processor_kwargs is None else mm_processor_kwargs
        if not isinstance(changes, Mapping):
            raise InvalidRequestError("mm_processor_kwargs must be an object", "mm_processor_kwargs")
        given = {name: value for name, value in changes.items() if value is not None}
        return self._layout.override(self._defaults, given)

    def open(self, source: object, options: Options | None = None) -> Image:
        """Checks and names the image in a file's bytes, a Pillow image or an array.

        One with too many patches is scaled down, unless the request's own `options` set its size.
        """
        merged = self.options(options)
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
            content = self._content_of(data)
        else:
            picture = pictures.convert(source, self._max_pixels)
            data, content = pictures.to_file(picture), _Content.of(picture)
        image = content.image(data, merged)
        self._layout.runs(image)  # refuses a shape that the processor would fail on
        is_sized = any((options or {}).get(name) is not None for name in _SIZE_OPTIONS)
        if not is_sized and self._layout.patches(image) > self._max_patches:
            image = content.image(data, self._layout.scaled_down(merged, self._max_patches))
        if (patches := self._layout.patches(image)) > self._max_patches:
            raise InvalidRequestError(
                f"the {image.width}×{image.height} image has {patches} patches that attend together, but "
                f"the limit is {self._max_patches} (--max-image-patches): {self._layout.fewer_patches}",
                "mm_processor_kwargs",
            )
        length = self._layout.runs(image)[1]
        if self._layout.bidirectional and self._step_tokens and length > self._step_tokens:
            raise InvalidRequestError(
                f"the image has {length} tokens that must be computed in one step, but the limit is "
                f"{self._step_tokens} (--max-num-batched-tokens)"
            )
        return image

    def token_count(self, image: Image) -> int:
        """The image's placeholders, which is also the number of its embeddings."""
        runs, length = self._layout.runs(image)
        return runs * length

    def preprocess(self, image: Image) -> dict[str, NDArray[Any]]:
        """The vision tower's inputs."""
        picture = pictures.decode(image.data, self._max_pixels)
        return dict(self._processor(picture, **image.options, return_tensors="np"))

    def expand(self, ids: Sequence[int], images: Sequence[Image], max_tokens: int | None = None) -> Prompt:
        """`ids` may hold one placeholder for each image, or all of them already."""
        if not images:
            return Prompt(ids)
        if self._placeholder not in ids:
            ids = [self._placeholder if token_id == self._marker else token_id for token_id in ids]
        found = self._find_placeholders(ids)
        needed = sum(map(self.token_count, images))
        if len(found) not in (len(images), needed):
            raise InvalidRequestError(
                f"the prompt has {len(found)} {self._placeholder_text} tokens, but its images need "
                f"{len(images)} (one each) or {needed} (already expanded)",
                "prompt",
            )
        _check_length(len(ids) - len(found) + needed, needed, max_tokens, "at least ")
        if len(found) == len(images) and (needed > len(found) or self._is_bare(ids, found[0], images[0])):
            ids = self._splice(ids, found, images)
            found = self._find_placeholders(ids)
        _check_length(len(ids), needed, max_tokens)
        if self._layout.bidirectional and ids[-1] == self._placeholder:  # scoring leaves the last token out
            raise InvalidRequestError("the prompt may not end inside an image: add its end marker", "prompt")
        placed = self._place(found, images)
        return Prompt(ids, placed, self._layout.rope_positions(len(ids), placed))

    def encode(
        self,
        text: str,
        images: Sequence[Image],
        add_special_tokens: bool = True,
        max_tokens: int | None = None,
    ) -> Prompt:
        return self.expand(self._tokenizer.encode(text, add_special_tokens, max_tokens), images, max_tokens)

    def encode_chat(self, messages: Sequence[Message], images: Sequence[Image], **options: Any) -> Prompt:
        """`images` are those of the image parts of `messages`, in order. The parts need not hold them.

        The options are those of `Tokenizer.encode_chat`.
        """
        if not (images or self._layout.text_through_processor) and self._tokenizer.chat_template:
            return Prompt(self._tokenizer.encode_chat(messages, **options))
        ids = self._tokenizer.encode_chat(messages, processor_template=self.chat_template, **options)
        if (found := ids.count(self._marker)) != len(images):
            marker = self._tokenizer.token_text(self._marker)
            cause = (
                f"text may not contain {marker}, and each image part needs an image"
                if found > len(images)
                else "each image needs an image part, in a message where the chat template shows images"
            )
            raise InvalidRequestError(
                f"the messages have {found} image placeholders for {len(images)} images: {cause}", "messages"
            )
        return self.expand(ids, images, options.get("max_tokens"))

    def _content_of(self, data: bytes) -> _Content:
        name = hashlib.sha256(data).digest()
        with self._memo_lock:
            if name in self._memo:
                self._memo.move_to_end(name)
                return self._memo[name]
        content = _Content.of(pictures.decode(data, self._max_pixels))
        with self._memo_lock:
            self._memo[name] = content
            if len(self._memo) > MEMO_FILES:
                self._memo.popitem(last=False)
        return content

    def _find_placeholders(self, ids: Sequence[int]) -> list[int]:
        return [position for position, token_id in enumerate(ids) if token_id == self._placeholder]

    def _is_bare(self, ids: Sequence[int], position: int, image: Image) -> bool:
        """With one embedding an image, only the tokens before a placeholder tell whether it is expanded."""
        expansion = self._layout.expansion(image)
        markers = expansion[: expansion.index(self._placeholder)]
        return list(ids[max(position - len(markers), 0) : position]) != markers

    def _splice(self, ids: Sequence[int], found: Sequence[int], images: Sequence[Image]) -> list[int]:
        expanded: list[int] = []
        start, margin = 0, self._layout.margin
        for position, image in zip(found, images, strict=True):
            expanded += self._with_margins(ids[start:position], margin if start else "", margin)
            expanded += self._layout.expansion(image)
            start = position + 1
        return [*expanded, *self._with_margins(ids[start:], margin, "")]

    def _with_margins(self, ids: Sequence[int], before: str, after: str) -> list[int]:
        """A run of newlines is tokenised as a whole, so those at the ends of `ids` are tokenised again."""
        tokenizer, first, last = self._tokenizer, 0, len(ids)
        while before and first < last and self._is_newlines(ids[first]):
            first += 1
        while after and first < last and self._is_newlines(ids[last - 1]):
            last -= 1
        before, after = before + tokenizer.decode(ids[:first]), tokenizer.decode(ids[last:]) + after
        if first == last:
            before, after = before + after, ""
        head, tail = (tokenizer.encode(text, add_special_tokens=False) for text in (before, after))
        return [*head, *ids[first:last], *tail]

    def _is_newlines(self, token_id: int) -> bool:
        """The ids of a caller's prompt have not been checked yet."""
        return 0 <= token_id < self._tokenizer.size and set(self._tokenizer.token_bytes(token_id)) == set(
            b"\n"
        )

    def _place(self, found: Sequence[int], images: Sequence[Image]) -> list[PlacedImage]:
        placed = []
        remaining = np.array(found, np.int32)
        for index, image in enumerate(images):
            runs, length = self._layout.runs(image)
            positions, remaining = np.split(remaining, [runs * length])
            if (np.diff(positions.reshape(runs, length)) != 1).any():
                raise InvalidRequestError(
                    f"the prompt was expanded for other images: image {index} needs its "
                    f"{self._placeholder_text} tokens in {runs} unbroken runs of {length}",
                    "prompt",
                )
            starts = positions[::length].tolist() if self._layout.bidirectional else []
            placed.append(PlacedImage(image, positions, [range(start, start + length) for start in starts]))
        return placed


def _check_length(tokens: int, image_tokens: int, max_tokens: int | None, bound: str = "") -> None:
    if max_tokens is not None and tokens > max_tokens:
        raise InvalidRequestError(
            f"the prompt has {bound}{tokens} tokens, {image_tokens} of them for images, "
            f"but the limit is {max_tokens} tokens",
            "prompt",
        )
