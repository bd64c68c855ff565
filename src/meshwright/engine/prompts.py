"""From a prompt as people give it (text, token ids or chat messages) to what the engine is asked."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshwright.engine.grammars.matcher import Compiler, Grammar
from meshwright.engine.grammars.schemas import check_size
from meshwright.engine.grammars.writer import Calling, GrammarWriter, is_spaced
from meshwright.engine.reply_options import ReplyOptions
from meshwright.engine.request import Request
from meshwright.errors import InputError, OptionError, PromptTooLongError
from meshwright.io.terminal import warn
from meshwright.text.messages import Chat, read_messages, read_tools
from meshwright.text.replies.dialect import NO_REASONING, Dialect
from meshwright.text.replies.formats import ReasoningFormat
from meshwright.text.replies.parser import Phase, ReplyParser, parser_for
from meshwright.text.replies.tools import Tool, checked_tools
from meshwright.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any] | None

_MAX_WARNINGS = 20
_ANY_ARGUMENTS = {"type": "object"}


@dataclass(frozen=True)
class Prepared:
    ids: list[int]
    encoder: "PromptEncoder"
    grammar: Grammar | None = None
    new_parser: Callable[[], ReplyParser] = ReplyParser
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def request(self, wanted: Request) -> Request:
        """`wanted` has all but what comes from the prompt."""
        encoder = self.encoder
        for option, tokens in (("logit_bias", wanted.logit_bias), ("stop_token_ids", wanted.stop_tokens)):
            if problem := encoder.outside(tokens):
                raise OptionError(option, f"The option {option} {problem[0]}", problem[1])
        stops = self.grammar or not wanted.ignore_stop_tokens
        # An adapter may have been trained with a chat template of its own, which ends a reply in its own way.
        own_stops = encoder.tokenizer.stop_ids if encoder.adapter and stops else ()
        return dataclasses.replace(
            wanted,
            prompt=self.ids,
            grammar=self.grammar,
            adapter=encoder.adapter,
            logit_bias={**self.logit_bias, **wanted.logit_bias},
            stop_tokens=[*wanted.stop_tokens, *own_stops],
        )


class PromptEncoder:
    """For a model, or for one of its adapters."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, allow_special_tokens: bool, adapter: int = 0) -> None:
        self.tokenizer = tokenizer
        self.adapter = adapter
        self._vocab_size = vocab_size
        self._allow_special_tokens = allow_special_tokens
        self._told: set[str] = set()
        self.compiler = functools.cache(functools.partial(Compiler, tokenizer))

    def share_grammars(self, other: "PromptEncoder") -> None:
        """For the same tokenizer, as its tables are large."""
        self.compiler = other.compiler

    @functools.cached_property
    def _dialect(self) -> Dialect:
        return Dialect(self.tokenizer)

    def prepare(self, prompt: Any, options: ReplyOptions, context: int) -> Prepared:
        if not isinstance(prompt, str | Chat) and len(prompt) and isinstance(prompt[0], Mapping):
            prompt = Chat(read_messages(list(prompt)))
        try:
            prepared = (self._chat if isinstance(prompt, Chat) else self._plain)(prompt, options, context)
        except UnicodeEncodeError as error:
            raise InputError("The prompt is not UTF-8 text.", "Check its encoding, or the terminal's.") from error
        ids = prepared.ids
        if not 0 < len(ids) <= context:
            kind = PromptTooLongError if ids else InputError
            raise kind(f"The prompt has {len(ids):,} tokens.", f"Give 1 to {context:,}, the model's context.")
        if problem := self.outside(ids):
            raise InputError(f"The prompt {problem[0]}", problem[1])
        return prepared

    def outside(self, ids: Any) -> tuple[str, str] | None:
        """The end of a sentence about an id that the model lacks, and the fix."""
        for each in ids:
            if not 0 <= each < self._vocab_size:
                return f"holds the token id {each}.", f"This model's ids run from 0 to {self._vocab_size - 1}."
        return None

    def _plain(self, prompt: Any, options: ReplyOptions, context: int) -> Prepared:
        if option := options.chat_option:
            raise OptionError(option, f"The prompt is plain text, and {option} is for a chat.", "Send it as a message.")
        options.callable_tools({})
        if isinstance(prompt, str):
            prompt.encode()
            self._check_length(prompt, context)
            ids = self.tokenizer.encode(prompt) or [self.tokenizer.opening]
        else:
            ids = [int(each) for each in prompt]
        return Prepared(ids, self, self._grammar(options, None, None, "answer"))

    def _chat(self, chat: Chat, options: ReplyOptions, context: int) -> Prepared:
        dialect = self._dialect
        listed = options.tools or chat.tools
        check_size("tools", listed, most_chars=None)
        try:
            tools = checked_tools(listed)
        except OptionError as error:
            if options.tools:
                raise
            tools = {}  # They are a data file's, and are shown to the model as they were in training.
            self._warn_once(f"{error.problem} So its calls are left in the text.")
        allowed, required = options.callable_tools(tools)
        effort = options.reasoning_effort
        variables = {**dialect.variables(effort), **options.variables, **chat.variables}

        messages = chat.messages
        if allowed and not required and options.structure and options.structure.kind == "json_schema":
            messages = dialect.with_schema(messages, options.structure.value)
        chat = Chat(messages, read_tools(listed) if allowed or not tools else None, variables)
        fitted = dialect.fitted(self.tokenizer.prepared(chat, self._allow_special_tokens))
        text, phase = dialect.prompt(fitted, effort not in NO_REASONING, options.continue_final_message)
        self._check_length(text, context)
        self._warn_of_omissions(fitted)

        calling = self._calling(options, allowed, required, is_narrowed=len(allowed) < len(tools))
        grammar = self._grammar(options, calling, dialect.reasoning, phase)
        if grammar and phase == "continuing":
            grammar = grammar.after(self.tokenizer.encode_rendered(fitted.messages[-1]["content"], opening=False))
        trims = bool(grammar and phase == "start" and is_spaced(options.structure))
        parser = functools.partial(parser_for(dialect.calls), dialect.calls, allowed, dialect.reasoning, phase, trims)
        bias = dialect.bias_against_reasoning() if effort in NO_REASONING else {}
        return Prepared(self.tokenizer.encode_rendered(text), self, grammar, parser, bias)

    def _calling(
        self, options: ReplyOptions, allowed: dict[str, Tool], required: bool, is_narrowed: bool
    ) -> Calling | None:
        """None where the model is free to write any calls that it likes."""
        is_strict = any(each.strict for each in allowed.values())
        parallel = options.parallel_tool_calls and not options.names_one_tool
        if not allowed or not (required or is_strict or is_narrowed or options.structure or not parallel):
            return None
        tools = [
            each if required or each.strict else dataclasses.replace(each, parameters=_ANY_ARGUMENTS)
            for each in allowed.values()
        ]
        check_size("tools", [each.parameters for each in tools])
        return Calling(self._dialect.calls, tools, required, parallel)

    def _grammar(
        self, options: ReplyOptions, calling: Calling | None, reasoning: ReasoningFormat | None, phase: Phase
    ) -> Grammar | None:
        if not (options.structure or calling):
            return None
        compiler = self.compiler()
        writer = functools.partial(GrammarWriter, compiler.markers)
        if options.structure and calling:  # Alone first, so that a refusal names the right one.
            compiler.compile(writer().reply(options.structure, None, None, "answer"), options.structure.option)
        option = options.structure.option if options.structure and not calling else "tools"
        text = writer().reply(options.structure, calling, reasoning, phase)
        try:
            return compiler.compile(text, option)
        except OptionError:
            for tool in calling.tools if calling else ():  # To name the one at fault.
                assert calling
                alone = writer().reply(None, calling._replace(tools=[tool]), None, "answer")
                compiler.compile(alone, option, f"the tool {tool.name!r}")
            raise

    def _warn_of_omissions(self, chat: Chat) -> None:
        template = self.tokenizer.chat
        for part in template.omissions(chat):
            self._warn_once(f"The model's chat template has no place for {part}, so the model does not see them.")
        for name in chat.variables:
            if not template.mentions(name):
                self._warn_once(f"The model's chat template has no variable {name[:80]!r}, so that changes nothing.")
        for name in template.unread_fields(chat):
            self._warn_once(f"The model's chat template does not read the field {name[:80]!r} of a message.")

    def _check_length(self, text: str, context: int) -> None:
        if self.tokenizer.is_longer(text, context):
            raise PromptTooLongError(
                f"The prompt has more than {context:,} tokens.", f"Give 1 to {context:,}, the model's context."
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._told and len(self._told) < _MAX_WARNINGS:
            self._told.add(text)
            warn(text)
