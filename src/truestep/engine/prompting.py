"""Makes prompts from what callers send: text, ids or messages, with or without images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from truestep.config import EngineConfig
from truestep.errors import BadImageError, ConfigError, InvalidRequestError
from truestep.images import Image, Prompt
from truestep.request import Request, SamplingParams
from truestep.text.chat import ChatRequest, Message, image_references
from truestep.text.constraints import Either
from truestep.text.control_tokens import Protector
from truestep.text.conversation import fit_conversation, plain_messages, protected
from truestep.text.grammar import AnswerFormat, Grammar, Grammars, answer_format
from truestep.text.markers import reader, write
from truestep.text.reply_formats import ReplyFormat
from truestep.text.reply_parser import AnswerStops, ReplyParser
from truestep.text.reply_shape import ReplyShape
from truestep.text.template import ChatTemplate
from truestep.text.tokenizer import Tokenizer
from truestep.text.tools import Function, Tool, read_functions
from truestep.vision.prompts import ImagePrompts
from truestep.vision.sources import MediaSources

Options = Mapping[str, Any] | None

# Enough to hold a marker and the line breaks after it, even a byte at a time.
_PROMPT_END_TOKENS = 48


@dataclass(frozen=True)
class PreparedChat:
    """A chat request's prompt, with what it takes to shape and read its replies."""

    prompt: Prompt
    shape: ReplyShape
    answer: AnswerFormat | None
    grammars: Grammars
    marker_ids: frozenset[int]

    @property
    def plain(self) -> bool:
        """Whether every event of a reply is text."""
        return self.shape.plain

    @property
    def constrained(self) -> bool:
        return self.answer is not None or self.shape.constrains_calls

    def grammar(self) -> Grammar | None:
        """It blocks while it compiles."""
        if not self.constrained:
            return None
        options = []
        if self.answer:
            source = self.shape.answer_source(self.grammars.subgrammar(self.answer))
            answer = self.grammars.compile_source(source, self.answer.param)
            options += [] if self.shape.must_call else [answer]
        if self.shape.functions:
            options.append(self._calls_grammar())
        return options[0] if len(options) == 1 else lambda: Either([start() for start in options])

    def request(self, sampling: SamplingParams, grammar: Grammar | None, **target: Any) -> Request:
        return Request.from_prompt(
            self.prompt,
            sampling=sampling,
            grammar=grammar,
            marker_ids=self.marker_ids,
            stop_finder=None if self.plain else partial(AnswerStops, self.shape),
            **target,
        )

    def parser(self) -> ReplyParser:
        """A reader for one choice."""
        return ReplyParser(self.shape)

    def _calls_grammar(self) -> Grammar:
        or_text = not (self.answer or self.shape.must_call)
        try:
            return self.grammars.compile_source(self.shape.calls_source(or_text), "tools")
        except InvalidRequestError:
            if all(function.strict or function.lark for function in self.shape.functions):
                raise
        # The schemas are too large together, or nothing fits one. Only strict tools can fail a request.
        return self.grammars.compile_source(self.shape.calls_source(or_text, any_arguments=True), "tools")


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
        self._template = ChatTemplate(tokenizer, vision.chat_template if vision else None)
        self._parses_special_tokens = config.parse_special_tokens or tokenizer.sanitizes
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

    @property
    def reply_format(self) -> ReplyFormat:
        return self._template.reply_format

    def marker_ids(self) -> frozenset[int]:
        """The special tokens that the reply format is written with."""
        return self._tokenizer.control_tokens.special_ids(self.reply_format.markers())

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

    def chat(self, messages: Sequence[Message], **options: Any) -> Prompt:
        """Only the prompt, of a `ChatRequest` with these fields."""
        return self.prepare(ChatRequest(messages=messages, **options)).prompt

    def prepare(
        self, chat: ChatRequest, *, any_length: bool = False, keep_last: int | None = None
    ) -> PreparedChat:
        """`any_length` and `keep_last` are as in `plain`."""
        functions = read_functions(chat.tools, self._max_schema_depth)
        answer = answer_format(chat.response_format, chat.structured_outputs)
        opened = self._open(image_references(chat.messages), chat.mm_processor_kwargs)
        tools = [] if chat.tool_choice == "none" else [function.shown for function in functions]
        encode = partial(
            self._encode_conversation,
            tools=tools,
            images=opened,
            # A prompt with images is never cut.
            max_tokens=None if any_length and not (opened and keep_last) else self._context,
            keep_last=None if opened else keep_last,
        )
        if (begun := self._begun_thought(chat)) is None:
            prompt = encode(chat)
            shape = self._shape_after(prompt, chat)
        else:
            # Templates rewrite or drop a message's thought, so it follows the generation prompt as it is.
            before = replace(chat, messages=chat.messages[:-1], continue_final_message=False, thinking=True)
            prompt, shape = self._continued(encode(replace(before, add_generation_prompt=True)), begun)
        shape = self._with_calls(shape, chat, functions)
        marker_ids = self._tokenizer.control_tokens.special_ids(shape.markers)
        return PreparedChat(prompt, shape, answer, self._grammars, marker_ids)

    def _encode_conversation(
        self, chat: ChatRequest, tools: Sequence[Tool], images: Sequence[Image], **limits: int | None
    ) -> Prompt:
        given = chat.chat_template_kwargs or {}
        variables = {**self._template.thinking_variables(chat.thinking, chat.reasoning_effort), **given}
        if "tools" in given and tools:
            raise InvalidRequestError("give tools or chat_template_kwargs.tools, not both", "tools")
        # With tools among its variables, the caller deals with the template directly.
        messages = chat.messages if "tools" in given else plain_messages(chat.messages)
        if not self._parses_special_tokens:
            everything, but_markers = self._protectors
            messages = [protected(message, everything, but_markers) for message in messages]
            tools = everything(tools)
        if "tools" not in given:
            messages, tools = fit_conversation(messages, tools, self._template)
        opens_turn = chat.add_generation_prompt
        return self._encode_chat(
            messages,
            images,
            add_generation_prompt=not chat.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=chat.continue_final_message,
            chat_template_kwargs={**variables, "tools": tools} if tools else variables,
            **limits,
        )

    @cached_property
    def _protectors(self) -> tuple[Protector, Protector]:
        protector = partial(self._tokenizer.control_tokens.protector, self._template.source)
        return protector(), protector(but=self.reply_format.markers())

    def _begun_thought(self, chat: ChatRequest) -> str | None:
        """The text after the thought's opener, if the reply that is to be continued starts with a thought."""
        last, markup = chat.messages[-1], self.reply_format.markup
        continues = chat.continue_final_message and not chat.add_generation_prompt
        if not (continues and markup.thought_opener and len(chat.messages) > 1):
            return None
        content = last.get("content") or ""
        if not isinstance(content, str):
            content = "".join(str(part.get("text", "")) for part in content)
        if last.get("role") != "assistant":
            return None
        if opener := reader(markup.thought_opener).match(content.lstrip()):
            return content.lstrip()[opener.end() :]
        thought = last.get("reasoning_content") or last.get("reasoning")
        return f"\n{thought}" if thought and not content else None

    def _continued(self, prompt: Prompt, thought: str) -> tuple[Prompt, ReplyShape]:
        markup, end = self.reply_format.markup, self._end_of(prompt)
        closed = reader(markup.thought_closer).search(thought) is not None
        if not self._parses_special_tokens:
            _, but_markers = self._protectors
            thought = but_markers(thought)
        if markup.thinking_after(end) != "begun":
            text = write(markup.thought_opener) + thought
        else:
            text = thought.removeprefix("\n") if end.endswith("\n") else thought
        ids = [*prompt.ids, *self._tokenizer.encode(text, add_special_tokens=False, max_tokens=self._context)]
        shape = ReplyShape(format=self.reply_format, thinking="off" if closed else "begun", answering=closed)
        return replace(prompt, ids=ids), shape

    def _shape_after(self, prompt: Prompt, chat: ChatRequest) -> ReplyShape:
        format = self.reply_format
        if chat.continue_final_message:
            thinking = format.markup.thinking_within(str(chat.messages[-1].get("content")))
            return ReplyShape(format=format, thinking=thinking, answering=thinking == "off")
        end = self._end_of(prompt)
        if format.markup.opens_answer(end):
            return ReplyShape(format=format, answering=True)
        return ReplyShape(format=format, thinking=format.markup.thinking_after(end))

    def _with_calls(self, shape: ReplyShape, chat: ChatRequest, offered: Sequence[Function]) -> ReplyShape:
        allowed = None if chat.allowed_tools is None else set(chat.allowed_tools)
        functions = [function for function in offered if allowed is None or function.name in allowed]
        must_call = chat.tool_choice == "required"
        if must_call and not functions:
            raise InvalidRequestError("tool_choice asks for a function that is not in tools", "tool_choice")
        if not functions or chat.tool_choice == "none":
            return shape
        # A model that was not trained on the format strays from it, or repeats a call until it is cut off.
        trained = self._template.shows_tools or self._template.call_style is not None
        return replace(
            shape,
            functions=functions,
            must_call=must_call,
            parallel=trained if chat.parallel_tool_calls is None else chat.parallel_tool_calls,
            needs_help=not self._template.shows_tools or len(functions) < len(offered),
        )

    def _end_of(self, prompt: Prompt) -> str:
        return self._tokenizer.decode(prompt.ids[-_PROMPT_END_TOKENS:])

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
        images = []
        for index, item in enumerate(references):
            try:
                source = self._sources.read(str(item), bare_base64) if isinstance(item, str | Path) else item
                images.append(self._vision.open(source, options))
            except InvalidRequestError as error:
                raise BadImageError(str(error), error.param, index) from error
        return images
