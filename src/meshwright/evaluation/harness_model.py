"""A model for lm-evaluation-harness, registered as `meshwright`. It needs neither torch nor transformers.

It frames every request as the harness's own `hf` model does, so that scores can be compared with published ones.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import lm_eval.models  # noqa: F401  (The harness lists its own models only if none is registered before them.)
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from meshwright.engine.deployment import Deployment
from meshwright.engine.request import SAMPLING_OPTIONS, Delta, Request, Sampling
from meshwright.errors import InputError
from meshwright.io.terminal import progress, warn
from meshwright.text.messages import Chat

_MAX_GENERATED = 256
_TOP_K = 50  # transformers' own, where it samples and nothing else is said.
_FROM_THE_MODEL = ("top_k", "top_p", "min_p", "repetition_penalty")  # The harness always sets the temperature.
# What else in generation_config.json would change transformers' text, unless it has this value.
_NOT_FOLLOWED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1,
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "begin_suppress_tokens", "forced_eos_token_id"), None),
}


class DeployedLM(TemplateLM):
    def __init__(self, deployment: Deployment, max_length: int | None = None) -> None:
        super().__init__()
        self._deployment = deployment
        self._tokenizer = deployment.tokenizer
        context = deployment.config.max_positions
        placement = deployment.placement
        held = min(context, placement.default_cache_tokens(placement.default_max_batch))
        self.max_length = held if max_length is None else max_length
        if not 2 <= self.max_length <= context:
            raise InputError(f"The window is {max_length:,} tokens.", f"Give 2 to {context:,}, the model's context.")

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.opening

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.template_source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = self._tokenizer.chat.render(Chat(chat_history), prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]  # The model is to go on with this message.
        last = last if last in text else last.strip()
        return text[: text.rindex(last) + len(last)]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode_many([string], opening=True)[0]
        return self._tokenizer.encode(string)

    def _complete(self, requests: list[Request], topic: str) -> Iterator[Delta]:
        if not requests:
            return
        with progress(topic, len(requests)) as update:
            for done, piece in enumerate(self._deployment.engine_for(requests).complete(requests), 1):
                update(done, f"{done:,} of {len(requests):,} requests")
                yield piece

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **unused: Any
    ) -> list[tuple[float, bool]]:
        scoring = []
        for _, context, continuation in requests:
            tokens = self._deployment.encode((context + continuation)[-self.max_length - 1 :], self.max_length + 1)
            if len(continuation) >= len(tokens):
                raise InputError(
                    f"An answer has {len(continuation):,} tokens, and the window is {self.max_length:,}.",
                    "Give a larger --window, or use a model with a longer context.",
                )
            scoring.append(Request(tokens, 0, num_alternatives=1, score_from=len(tokens) - len(continuation)))
        results = []
        for (key, _, _), piece in zip(requests, self._complete(scoring, "Scoring"), strict=True):
            greedy = all(each.id in each.alternatives for each in piece.scores)
            results.append((sum(each.logprob for each in piece.scores), greedy))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        if self._tokenizer.prefix:
            warn(
                "The harness puts two BOS tokens in a text's first window and none in the others, which this model "
                "is not used to. For a fair perplexity, run: meshwright eval MODEL FILE"
            )
        texts: list[list[Any]] = [
            [
                (None, *make_disjoint_window(each))
                for each in get_rolling_token_windows(
                    self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
                )
            ]
            for request in requests
        ]
        scores = iter(self._loglikelihood_tokens([window for windows in texts for window in windows]))
        totals = [sum(next(scores)[0] for _ in windows) for windows in texts]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def _generation(self, context: str, given: dict[str, Any], variant: int) -> Request:
        options = dict(normalize_gen_kwargs(given, _MAX_GENERATED))
        stop = list(filter(None, options.pop("until")))
        max_tokens = options.pop("max_gen_toks")
        if max_tokens >= self.max_length:
            raise InputError(
                f"The task generates {max_tokens:,} tokens, and the window is {self.max_length:,}.",
                "Lower its max_gen_toks, or use a model with a longer context.",
            )
        options["temperature"] = options.get("temperature", 1.0) if options.pop("do_sample") else 0.0
        if unknown := [
            key for key in options if key not in SAMPLING_OPTIONS and (key, options[key]) != ("num_beams", 1)
        ]:
            raise InputError(f"The task generates with {unknown[0]}, which is not supported.", "Remove that setting.")
        prompt = self._deployment.encode(self.tok_encode(context)[max_tokens - self.max_length :] or "")
        own = self._tokenizer.generation_config
        options = {"top_k": _TOP_K} | {key: own[key] for key in _FROM_THE_MODEL if own.get(key) is not None} | options
        sampling = Sampling(**{key: options[key] for key in SAMPLING_OPTIONS if key in options})
        suppressed = dict.fromkeys(own.get("suppress_tokens") or (), -100.0)
        return Request(prompt, max_tokens, sampling, seed=0, variant=variant, stop=stop, logit_bias=suppressed)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        own = self._tokenizer.generation_config
        for key in (key for key, usual in _NOT_FOLLOWED.items() if own.get(key) and own[key] != usual):
            warn(f"The model's generation_config.json sets {key}, which hf follows and Meshwright does not.")
        asked = [self._generation(each.args[0], each.args[1], index) for index, each in enumerate(requests)]
        texts = [piece.text for piece in self._complete(asked, "Generating")]
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts
