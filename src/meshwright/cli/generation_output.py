"""Generated text on standard output: as it comes, or as JSON."""

from collections.abc import Iterable
from json import dumps
from typing import TYPE_CHECKING, Any

from meshwright.cli.output import print_text
from meshwright.io.terminal import printable

if TYPE_CHECKING:
    from meshwright import Generation, LanguageModel


class Printer:
    def __init__(self, model: "LanguageModel", logprobs: bool, as_json: bool) -> None:
        self._model = model
        self._logprobs = logprobs
        self.as_json = as_json

    def record(self, result: "Generation") -> dict[str, Any]:
        record: dict[str, Any] = {"text": result.text, "tokens": result.tokens, "finish_reason": result.finish_reason}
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

    def show(self, prompt: str, pieces: Iterable["Generation"]) -> str:
        """Prints each piece as it comes, and gives their text."""
        seen: list[Generation] = []
        for piece in pieces:
            if not seen:
                print_text((prompt, "bold"), end="")
            print(printable(piece.text), end="", flush=True)
            seen.append(piece)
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
        return "".join(piece.text for piece in seen)

    def _quoted(self, token: int) -> str:
        return dumps(self._model.decode([token]), ensure_ascii=False)
