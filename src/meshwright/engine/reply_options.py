"""What is asked of a reply beside its sampling: its shape, its tools, its reasoning and its adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from meshwright.engine.grammars.schemas import Structure
from meshwright.errors import OptionError, suggest
from meshwright.text.replies.dialect import EFFORTS
from meshwright.text.replies.tools import Tool

_MODES = ("auto", "required", "none")
_CHOICE_SHAPE = 'Give "auto", "required", "none", or {"type": "function", "function": {"name": "..."}}.'


@dataclass(frozen=True)
class ReplyOptions:
    structure: Structure | None = None
    tools: Any = None
    tool_choice: Any = "auto"  # One of the modes, a tool's name, or as OpenAI's APIs write a choice.
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the chat template.
    adapter: str | None = None

    def __post_init__(self) -> None:
        if self.reasoning_effort not in (None, *EFFORTS):
            effort = str(self.reasoning_effort)[:80]
            raise OptionError("reasoning_effort", f"The reasoning effort is {effort!r}.", suggest(effort, EFFORTS))

    @property
    def chat_option(self) -> str | None:
        """One that is set, and that plain text cannot take."""
        return next((name for name in ("tools", "continue_final_message") if getattr(self, name)), None)

    def callable_tools(self, tools: Mapping[str, Tool]) -> tuple[dict[str, Tool], bool]:
        """Those that the choice allows, and whether one must be called."""
        mode, names = self._choice()
        for name in names or ():
            if name not in tools:
                fix = suggest(name[:80], tools) if tools else "Give the tools too."
                raise OptionError("tool_choice", f"The chosen tool, {name[:80]!r}, is not among the tools.", fix)
        allowed = {name: tool for name, tool in tools.items() if mode != "none" and (names is None or name in names)}
        if mode == "required" and not allowed:
            raise OptionError("tool_choice", "A tool call is required, and there are no tools.", "Give the tools too.")
        return allowed, mode == "required"

    @property
    def names_one_tool(self) -> bool:
        choice = self.tool_choice
        return choice.get("type") != "allowed_tools" if isinstance(choice, dict) else choice not in (*_MODES, "any")

    def _choice(self) -> tuple[str, list[str] | None]:
        choice = "required" if self.tool_choice == "any" else self.tool_choice  # Mistral's and Anthropic's word.
        if isinstance(choice, str):
            return (choice, None) if choice in _MODES else ("required", [choice])
        try:
            if self.names_one_tool:
                mode, entries = "required", [choice]
            else:
                listed = choice.get("allowed_tools", choice)
                mode, entries = listed["mode"], listed["tools"]
            names = [each.get("function", each)["name"] for each in entries]
        except (AttributeError, KeyError, TypeError):
            mode, names = None, []
        if mode not in _MODES or not all(isinstance(each, str) for each in names):
            raise OptionError("tool_choice", "The choice of tool cannot be read.", _CHOICE_SHAPE)
        return mode, names
