"""Makes prompts from what callers send: text, ids or messages, with or without images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from truestep.config import EngineConfig
from truestep.errors import ConfigError, InvalidRequestError
from truestep.images import Image, Prompt
from truestep.request import Request, SamplingParams
from truestep.text.chat import ChatRequest, Message, image_references
from truestep.text.constraints import Either
from truestep.text.grammar import AnswerFormat, Grammar, Grammars, answer_format
from truestep.text.reply_parser import EventParser
from truestep.text.reply_shape import PLAIN, ReplyShape, thinking_after, thinking_within
from truestep.text.tokenizer import Tokenizer
from truestep.text.tool_messages import uses_tools, with_tools
from truestep.text.tools import Tool, ToolFormat, detect_format, read_functions
from truestep.vision.prompts import ImagePrompts
from truestep.vision.sources import MediaSources

Options = Mapping[str, Any] | None

# Enough to hold a tag and the line breaks after it.
_PROMPT_END_TOKENS = 12


@dataclass(frozen=True)
class PreparedChat:
    """A chat request's prompt, with what it takes to shape and read its replies."""

    prompt: Prompt
    shape: ReplyShape
    answer: AnswerFormat | None
    grammars: Grammars
    hides_tags: bool

    @property
    def plain(self) -> bool:
        """Whether every event of a reply is text."""
        return self.shape == PLAIN

    @property
    def constrained(self) -> bool:
        return self.answer is not None or self.shape.constrains_calls

    def grammar(self) -> Grammar | None:
        """It blocks while it compiles."""
        if not self.constrained:
            return None
        shape, grammars, options = self.shape, self.grammars, []
        if self.answer:
            part = grammars.part(self.answer.structured_outputs, self.answer.param)
            answer = grammars.compile_source(shape.answer_source(part), self.answer.param)
            options += [] if shape.must_call else [answer]
        if shape.functions:
            or_text = not (self.answer or shape.must_call)
            options.append(grammars.compile_source(shape.calls_source(or_text), "tools"))
        return options[0] if len(options) == 1 else lambda: Either([start() for start in options])

    def request(self, sampling: SamplingParams, grammar: Grammar | None, **target: Any) -> Request:
        if self.hides_tags:
            sampling = replace(sampling, skip_special_tokens=False)
        return Request.from_prompt(self.prompt, sampling=sampling, grammar=grammar, **target)

    def parser(self) -> EventParser:
        """A reader for one choice."""
        return EventParser(self.shape)


class Prompter:
    """Its methods block while they fetch, decode and tokenise."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer,
        vision: ImagePrompts | None,
        context: int,
        any_path: bool,
        grammars: Grammars,
    ) -> None:
        root = None if config.media_root is None else Path(config.media_root)
        if root and not (config.media_root and root.is_dir()):
            raise ConfigError(f"--media-root {config.media_root!r} is not a folder")
        self._tokenizer, self._vision, self._context = tokenizer, vision, context
        self._grammars, self._max_schema_depth = grammars, config.limits.max_schema_depth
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

    @property
    def reply_format(self) -> ToolFormat:
        return replace(self.tool_format, thinks="</think>" in (self._tokenizer.chat_template or ""))

    def prepare(
        self, chat: ChatRequest, *, any_length: bool = False, keep_last: int | None = None
    ) -> PreparedChat:
        functions = read_functions(chat.tools, self._max_schema_depth)
        answer = answer_format(chat.response_format, chat.structured_outputs)
        opens_turn, variables = chat.add_generation_prompt, dict(chat.chat_template_kwargs)
        if chat.thinking is not None:
            variables.setdefault("enable_thinking", chat.thinking)
        if chat.reasoning_effort is not None:
            variables.setdefault("reasoning_effort", chat.reasoning_effort)
        prompt = self.chat(
            chat.messages,
            tools=() if chat.tool_choice == "none" else chat.tools,
            mm_processor_kwargs=chat.mm_processor_kwargs,
            add_generation_prompt=not chat.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=chat.continue_final_message,
            chat_template_kwargs=variables,
            any_length=any_length,
            keep_last=keep_last,
        )
        tokenizer = self._tokenizer
        if chat.continue_final_message:
            shape = ReplyShape(thinking=thinking_within(str(chat.messages[-1].get("content"))))
        else:
            end = tokenizer.decode(prompt.ids[-_PROMPT_END_TOKENS:])
            shape = ReplyShape(thinking=thinking_after(end, tokenizer.chat_template or ""))
        if chat.allowed_tools is not None:
            functions = [function for function in functions if function.name in chat.allowed_tools]
        must_call = chat.tool_choice == "required"
        if must_call and not functions:
            raise InvalidRequestError("tool_choice asks for a function that is not in tools", "tool_choice")
        if functions and chat.tool_choice != "none":
            format = self.tool_format
            # Models that were not trained on the format tend to repeat a call until they run out of tokens.
            parallel = format.in_template if chat.parallel_tool_calls is None else chat.parallel_tool_calls
            shape = replace(shape, functions=functions, format=format, must_call=must_call, parallel=parallel)
        hides_tags = any(
            tag not in tokenizer.decode(tokenizer.encode(tag, False), True) for tag in shape.tags
        )
        return PreparedChat(prompt, shape, answer, self._grammars, hides_tags)

    def plain(
        self,
        prompt: str | Sequence[int],
        images: Sequence[object] = (),
        *,
        mm_processor_kwargs: Options = None,
        add_special_tokens: bool = True,
        any_length: bool = False,
        keep_last: int | None = None,
        allow_bare_base64: bool = False,
    ) -> Prompt:
        """Text too long for the context is refused early, unless `any_length`.

        A caller that will cut the prompt also gives `keep_last`, so that the rest is not tokenised.
        """
        opened = self._open(images, mm_processor_kwargs, allow_bare_base64)
        limit = None if any_length and not (opened and keep_last) else self._context
        if self._vision and opened:
            if isinstance(prompt, str):
                return self._vision.encode(prompt, opened, add_special_tokens, limit)
            return self._vision.expand(prompt, opened, limit)
        if isinstance(prompt, str):
            return Prompt(self._tokenizer.encode(prompt, add_special_tokens, limit, keep_last))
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
        keep_last: int | None = None,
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
            # A prompt with images is never cut.
            "max_tokens": None if any_length and not (opened and keep_last) else self._context,
            "keep_last": None if opened else keep_last,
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
        self._vision.options(options)  # refuses bad ones before any image is fetched
        sources = (
            self._sources.read(str(item), bare_base64) if isinstance(item, str | Path) else item
            for item in references
        )
        return [self._vision.open(source, options) for source in sources]
