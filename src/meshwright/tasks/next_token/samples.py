"""The texts that a language model's report shows from before and after training."""

import numpy as np

from meshwright.config.language import DEFAULT_TEMPERATURE
from meshwright.data.text.packing import ID_BITS, STARTS, TRAINED
from meshwright.engine.engine import Engine
from meshwright.engine.request import Request, Sampling
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.sharding import Execution
from meshwright.tasks.next_token.batches import PackedSequences
from meshwright.tasks.next_token.task import NextToken


def generate_samples(
    task: NextToken, corpus: PackedSequences, weights: Arrays, execution: Execution
) -> list[tuple[str, str]]:
    model = fill(task.blueprint, weights)
    tokenizer = task.model.tokenizer
    max_tokens = task.config.samples.max_tokens
    prompts = [each for each in _prompts(task, corpus) if 0 < len(each) < model.config.max_positions]
    if not (prompts and max_tokens):
        return []
    longest = min(max(map(len, prompts)) + max_tokens, model.config.max_positions)
    engine = Engine(model, tokenizer, execution, max_batch=4, cache_tokens=2 * longest)
    requests = [Request(prompt, max_tokens, Sampling(DEFAULT_TEMPERATURE), task.config.seed) for prompt in prompts]
    return [
        (tokenizer.decode(prompt[1:] if prompt[:1] == tokenizer.prefix else prompt), reply.text)
        for prompt, reply in zip(prompts, engine.complete(requests), strict=True)
    ]


def _prompts(task: NextToken, corpus: PackedSequences) -> list[list[int]]:
    """The user's, or else the openings of two held-out sequences."""
    config = task.config
    tokenizer = task.model.tokenizer
    if config.samples.prompts is None:
        sequences = corpus.validation_sequences(np.arange(min(2, corpus.num_validation_sequences)))
        if not len(sequences):
            sequences = corpus.training_sequences(np.array([config.first_step * (config.batch_size or 0)]))
        return [list(prompt) for prompt in dict.fromkeys(map(_opening, sequences))]
    if not corpus.has_chats:
        return [tokenizer.encode(prompt) for prompt in config.samples.prompts]

    # With the system prompt and the variables that training has.
    data = config.data
    system = [{"role": "system", "content": data.system}] if data.system else []
    chats = [[*system, {"role": "user", "content": prompt}] for prompt in config.samples.prompts]
    return [tokenizer.encode_chat(chat, data.chat_template_kwargs, data.allow_special_tokens) for chat in chats]


def _opening(sequence: np.ndarray) -> tuple[int, ...]:
    """Of its first example: all up to the reply, or of plain text a few words."""
    first_target = int(np.flatnonzero(sequence & TRAINED)[0])
    ends = (index for index in range(1, len(sequence)) if sequence[index] & STARTS or not sequence[index])
    length = next(ends, len(sequence))
    end = first_target if first_target > 2 else max(first_target, min(8, length // 2))
    return tuple((sequence[:end] & ID_BITS).tolist())
