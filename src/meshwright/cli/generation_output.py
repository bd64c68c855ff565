"""Generated text on standard output: as it comes, or as JSON."""

import dataclasses
from collections.abc import Iterable
from json import dumps
from typing import TYPE_CHECKING, Any

from meshwright.cli.output import print_text
from meshwright.io.terminal import console, printable
from meshwright.text.replies.parser import Parts

if TYPE_CHECKING:
    from meshwright import Generation, LanguageModel


class Printer:
    def __init__(self, model: "LanguageModel", logprobs: bool, as_json: bool) -> None:
        self._model = model
        self._logprobs = logprobs
        self.as_json = as_json

    def record(self, result: "Generation") -> dict[str, Any]:
        record: dict[str, Any] = {"text": result.text, "tokens": result.tokens, "finish_reason": result.finish_reason}
        if result.content != result.text:
            record["message"] = result.message
        if self._logprobs:
            record["logprobs"] = result.logprobs
        if result.top_logprobs is not None:
            record["top_logprobs"] = [
                [
                    {"token": token, "text": self._model.decode([token]), "logprob": value}
                    for token, value in top.items()
                ]
                for top in result.top_logprobs
            ]
        return record

    def heading(self, text: str) -> None:
        print_text((f"--- {text}", "cyan"))

    def show(self, prompt: str, pieces: Iterable["Generation"]) -> "Generation":
        """Prints each piece as it comes, and gives their parts as one. Reasoning is dim, and goes to standard error."""
        seen: list[Generation] = []
        is_reasoning = has_called = False
        for piece in pieces:
            if not seen:
                print_text((prompt, "bold"), end="")
            if piece.reasoning:
                console.print(printable(piece.reasoning), style="dim", end="", markup=False, soft_wrap=True)
                is_reasoning = True
            if is_reasoning and (piece.content or piece.tool_calls or piece.finish_reason):
                console.print("\n")
                is_reasoning = False
            print(printable(piece.content), end="", flush=True)
            seen.append(piece)
            for call in piece.tool_calls:
                follows = has_called or any(each.content for each in seen)
                print("\n" * follows + printable(dumps(call["function"], ensure_ascii=False)), end="", flush=True)
                has_called = True
        print_text()
        if self._logprobs:
            print_text("\n  token  log-probability")
            for piece in seen:
                for index, (token, logprob) in enumerate(zip(piece.tokens, piece.logprobs, strict=True)):
                    top = piece.top_logprobs[index] if piece.top_logprobs else {}
                    others = "".join(f"  {self._quoted(each)} {value:.2f}" for each, value in top.items())
                    print_text(
                        f"{token:7}  {logprob:15.4f}", f"  {self._quoted(token):<16}" if top else "", (others, "dim")
                    )
        return dataclasses.replace(seen[-1], **vars(Parts.joined(seen)))  # type: ignore[arg-type]

    def _quoted(self, token: int) -> str:
        return dumps(self._model.decode([token]), ensure_ascii=False)
