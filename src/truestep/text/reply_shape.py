"""What one chat reply may hold besides its answer, and the grammar that keeps it so."""

from collections.abc import Sequence
from dataclasses import dataclass

from truestep.text.argument_grammar import Rules, arguments_rule, enforces_lark
from truestep.text.grammar import Source, Subgrammar
from truestep.text.markers import lark
from truestep.text.reply_formats import ReplyFormat, ThinkingState
from truestep.text.tools import Function


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    format: ReplyFormat
    thinking: ThinkingState = "off"
    functions: Sequence[Function] = ()
    must_call: bool = False
    parallel: bool = True
    needs_help: bool = False  # the model may write calls that are not in the format, or not in `functions`
    answering: bool = False  # the prompt holds the start of the answer

    @property
    def plain(self) -> bool:
        return self.thinking == "off" and not self.functions and not self.format.markup.hidden

    @property
    def markers(self) -> list[str]:
        thoughts = self.thinking != "off" or bool(self.format.markup.others)
        return self.format.markers(thoughts, calls=bool(self.functions))

    @property
    def constrains_calls(self) -> bool:
        format = self.format.calls
        strict = any(f.strict or (f.lark and enforces_lark(format)) for f in self.functions)
        return bool(self.functions) and (self.must_call or strict or self.needs_help or not self.parallel)

    def answer_source(self, answer: Subgrammar) -> Source:
        markup = self.format.markup
        if self.thinking == "off" and not markup.answer_opener:
            return [answer]
        rules = Rules()
        body = rules.subgrammar(answer)
        if markup.answer_opener and not self.answering:
            body = f"{rules.marker(markup.answer_opener)} {body}"
        if markup.answer_closer:
            body += f" {rules.marker(markup.answer_closer)}?"
        return self._after_thought(rules, body)

    def calls_source(self, or_text: bool, any_arguments: bool = False) -> Source:
        """With `any_arguments`, only strict functions are held to their schemas."""
        format, rules = self.format.calls, Rules()
        arguments = {f.name: arguments_rule(rules, f, format, any_arguments) for f in self.functions}

        def call(before: str) -> str:
            # The lexer cannot go back, so space is part of the terminal that follows it.
            heads = {name: rules.marker(before + format.whole_head, name=name) for name in arguments}
            choice = rules.rule(" | ".join(f"{heads[name]} {rule}" for name, rule in arguments.items()))
            return f"{choice} {rules.marker(format.whole_tail)}"

        further = f"({call(format.separator)})*" if self.parallel else ""
        calls = rules.rule(f"{call('')} {further} {rules.marker(format.closer)}")
        if not or_text:
            return self._after_thought(rules, f"{rules.marker(format.opener)} {calls}")
        # A thought may mention a call without making one.
        thought = lark(self.format.markup.thought_opener)
        no_thought = rf" & ~(/\s*/ {thought} TEXT)" if self.thinking == "optional" else ""
        if not format.opener:
            no_call = rf'~(/\s*/ {lark(format.head)} "{{" TEXT)'
            return self._after_thought(rules, f"{calls} | {rules.terminal(f'TEXT & {no_call}{no_thought}')}")
        text = rules.terminal(f"TEXT{no_thought}")
        lead = rules.lazy(f"(TEXT {lark(format.opener.lstrip())}){no_thought}")
        body = f"({lead} {calls})* {text}" if self.parallel else f"{lead} {calls} | {text}"
        return self._after_thought(rules, body)

    def _after_thought(self, rules: Rules, body: str) -> Source:
        if self.thinking == "off":
            return rules.source(body)
        markup = self.format.markup
        opener = lark(markup.thought_opener) if self.thinking == "optional" else ""
        thought = rules.lazy(f"{opener} TEXT {lark(markup.thought_closer)}") + r" /\n\n?/?"
        return rules.source(f"({thought})? ({body})" if opener else f"{thought} ({body})")
