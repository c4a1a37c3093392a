"""Makes prompts from what callers send: text, ids or messages, with or without images."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from truestep.config import EngineConfig
from truestep.errors import ConfigError, InvalidRequestError
from truestep.images import Image, Prompt
from truestep.text.chat import Message, image_references
from truestep.text.tokenizer import Tokenizer
from truestep.text.tool_messages import uses_tools, with_tools
from truestep.text.tools import Tool, ToolFormat, detect_format
from truestep.vision.prompts import ImagePrompts
from truestep.vision.sources import MediaSources

Options = Mapping[str, Any] | None


class Prompter:
    """Its methods block while they fetch, decode and tokenise."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer,
        vision: ImagePrompts | None,
        context: int,
        any_path: bool,
    ) -> None:
        root = None if config.media_root is None else Path(config.media_root)
        if root and not (config.media_root and root.is_dir()):
            raise ConfigError(f"--media-root {config.media_root!r} is not a folder")
        self._tokenizer, self._vision, self._context = tokenizer, vision, context
        self._max_images = config.limits.max_images
        self._sources = MediaSources(
            root,
            config.allowed_media_domains,
            config.limits.max_image_bytes,
            config.media_timeout,
            any_path=any_path and root is None,
        )

    @property
    def takes_images(self) -> bool:
        return self._vision is not None

    @cached_property
    def tool_format(self) -> ToolFormat:
        def render(messages: Sequence[Message], variables: Options) -> str:
            return self._tokenizer.decode(self._encode_chat(messages, [], chat_template_kwargs=variables).ids)

        return detect_format(render)

    def plain(
        self,
        prompt: str | Sequence[int],
        images: Sequence[object] = (),
        *,
        mm_processor_kwargs: Options = None,
        add_special_tokens: bool = True,
        any_length: bool = False,
        allow_bare_base64: bool = False,
    ) -> Prompt:
        """Text too long for the context is refused early, unless `any_length`."""
        opened = self._open(images, mm_processor_kwargs, allow_bare_base64)
        limit = None if any_length else self._context
        if self._vision and opened:
            if isinstance(prompt, str):
                return self._vision.encode(prompt, opened, add_special_tokens, limit)
            return self._vision.expand(prompt, opened, limit)
        if isinstance(prompt, str):
            return Prompt(self._tokenizer.encode(prompt, add_special_tokens, limit))
        return Prompt(prompt)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Tool] = (),
        mm_processor_kwargs: Options = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Options = None,
        any_length: bool = False,
    ) -> Prompt:
        opened = self._open(image_references(messages), mm_processor_kwargs)
        if "tools" in (chat_template_kwargs or {}):  # the caller deals with the template directly
            if tools:
                raise InvalidRequestError("give tools or chat_template_kwargs.tools, not both", "tools")
        elif tools or uses_tools(messages):
            messages = with_tools(messages, tools, self.tool_format)
            if tools and self.tool_format.in_template:
                chat_template_kwargs = {**(chat_template_kwargs or {}), "tools": tools}
        options: dict[str, Any] = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
            "max_tokens": None if any_length else self._context,
        }
        return self._encode_chat(messages, opened, **options)

    def _encode_chat(self, messages: Sequence[Message], images: Sequence[Image], **options: Any) -> Prompt:
        if self._vision:
            return self._vision.encode_chat(messages, images, **options)
        return Prompt(self._tokenizer.encode_chat(messages, **options))

    def _open(self, references: Sequence[Any], options: Options, bare_base64: bool = False) -> list[Image]:
        if self._vision is None:
            if len(references) or options:
                raise InvalidRequestError("this model takes no images, and no mm_processor_kwargs")
            return []
        if len(references) > self._max_images:
            raise InvalidRequestError(
                f"the prompt has {len(references)} images, but the limit is {self._max_images} (--max-images)"
            )
        merged = self._vision.options(options)
        sources = (
            self._sources.read(str(item), bare_base64) if isinstance(item, str | Path) else item
            for item in references
        )
        return [self._vision.open(source, merged) for source in sources]
