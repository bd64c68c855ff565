"""The texts that a language model's report shows from before and after training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshwright.config.language import DEFAULT_TEMPERATURE
from meshwright.data.text.packing import ID_BITS, STARTS, TRAINED
from meshwright.engine.live import LiveModel, Workload
from meshwright.engine.request import Request, Sampling
from meshwright.nn.weights import Arrays
from meshwright.parallel.sharding import Execution
from meshwright.tasks.next_token.batches import PackedSequences
from meshwright.tasks.next_token.task import NextToken
from meshwright.text.tokenizer import Tokenizer
from meshwright.training.setup import Sample

NUM_SAMPLES = 2
_AT_ONCE = 4
_MOST_EXPECTED_TOKENS = 200


class Opening(NamedTuple):
    ids: Sequence[int]
    expected: str | None = None

    def with_reply(self, text: str, tokenizer: Tokenizer) -> Sample:
        ids = list(self.ids)
        return Sample(tokenizer.decode(ids[1:] if ids[:1] == tokenizer.prefix else ids), text, self.expected)


def generate_samples(task: NextToken, corpus: PackedSequences, weights: Arrays, execution: Execution) -> list[Sample]:
    config = task.config
    sequences = corpus.validation_sequences(np.arange(min(NUM_SAMPLES, corpus.num_validation_sequences)))
    if not len(sequences):
        sequences = corpus.training_sequences(np.array([config.first_step * (config.batch_size or 0)]))
    openings = [opening_of(each, task.model.tokenizer) for each in sequences]
    return sample_texts(task, openings, corpus.has_chats, weights, execution)


def sample_texts(
    task: NextToken, openings: Sequence[Opening], has_chats: bool, weights: Arrays, execution: Execution
) -> list[Sample]:
    """The user's prompts take the place of these `openings`."""
    config = task.config
    context = task.model.config.max_positions
    tokenizer = task.model.tokenizer
    max_tokens = config.samples.max_tokens
    if config.samples.prompts is not None:
        openings = [Opening(_encoded(task, prompt, has_chats)) for prompt in config.samples.prompts]
    openings = list({tuple(each.ids): each for each in openings if 0 < len(each.ids) < context}.values())
    if not (openings and max_tokens):
        return []
    longest = min(max(len(each.ids) for each in openings) + max_tokens, context)
    requests = [Request(each.ids, max_tokens, Sampling(DEFAULT_TEMPERATURE), config.seed) for each in openings]
    replies = LiveModel(task.blueprint, tokenizer, Workload(_AT_ONCE, longest)).complete(requests, weights, execution)
    return [each.with_reply(reply.text, tokenizer) for each, reply in zip(openings, replies, strict=True)]


def _encoded(task: NextToken, prompt: str, as_chat: bool) -> list[int]:
    """With the system prompt and the variables that training has."""
    tokenizer = task.model.tokenizer
    if not as_chat:
        return tokenizer.encode(prompt)
    data = task.config.data
    system = [{"role": "system", "content": data.system}] if data.system else []
    chat = [*system, {"role": "user", "content": prompt}]
    return tokenizer.encode_chat(chat, data.chat_template_kwargs, data.allow_special_tokens)


def opening_of(sequence: np.ndarray, tokenizer: Tokenizer) -> Opening:
    """Of its first example: all up to the reply, and that reply; or of plain text a few words."""
    first_target = int(np.flatnonzero(sequence & TRAINED)[0])
    ends = (index for index in range(1, len(sequence)) if sequence[index] & STARTS or not sequence[index])
    length = next(ends, len(sequence))
    ids = (sequence[:length] & ID_BITS).tolist()
    if first_target <= 2:
        return Opening(ids[: max(first_target, min(8, length // 2))])
    untrained = (index for index in range(first_target, length) if not sequence[index] & TRAINED)
    reply = [each for each in ids[first_target : next(untrained, length)] if each not in tokenizer.stop_ids]
    expected = tokenizer.decode(reply[:_MOST_EXPECTED_TOKENS], after=ids[:first_target])
    return Opening(ids[:first_target], expected + " …" * (len(reply) > _MOST_EXPECTED_TOKENS))
