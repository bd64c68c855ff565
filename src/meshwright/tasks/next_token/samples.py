"""The texts that a language model's report shows from before and after training."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from meshwright.config.language import DEFAULT_TEMPERATURE
from meshwright.data.text.packing import ID_BITS, STARTS, TRAINED
from meshwright.engine.engine import Engine
from meshwright.engine.request import Request, Sampling
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import Arrays, bytes_per_device, fill, named
from meshwright.parallel import hosts
from meshwright.parallel.sharding import Execution
from meshwright.tasks.next_token.batches import PackedSequences
from meshwright.tasks.next_token.task import NextToken


def generate_samples(
    task: NextToken, corpus: PackedSequences, weights: Arrays, execution: Execution
) -> list[tuple[str, str]]:
    context = task.model.config.max_positions
    tokenizer = task.model.tokenizer
    max_tokens = task.config.samples.max_tokens
    prompts = [each for each in _prompts(task, corpus) if 0 < len(each) < context]
    if not (prompts and max_tokens):
        return []
    longest = min(max(map(len, prompts)) + max_tokens, context)
    model = _for_engine(task.blueprint, weights, execution)
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding), model)
    engine = Engine(shapes, lambda: model, tokenizer, execution, max_batch=4, cache_tokens=2 * longest)
    requests = [Request(prompt, max_tokens, Sampling(DEFAULT_TEMPERATURE), task.config.seed) for prompt in prompts]
    return [
        (tokenizer.decode(prompt[1:] if prompt[:1] == tokenizer.prefix else prompt), reply.text)
        for prompt, reply in zip(prompts, engine.complete(requests), strict=True)
    ]


def _for_engine(blueprint: Decoder, weights: Arrays, execution: Execution) -> Decoder:
    """Stacked layers are taken apart once, in the compute type, unless the devices have no room for that copy."""
    if not blueprint.stacks:
        return fill(blueprint, weights)
    specs = {name: spec for name, spec in named(blueprint).items() if spec.stacked}
    memory = execution.mesh.local_devices[0].memory_stats() or {}
    free = memory.get("bytes_limit", math.inf) - memory.get("bytes_in_use", 0)
    if not all(hosts.gather(1.5 * bytes_per_device(specs, execution.mesh.shape, execution.dtype) < free)):
        return fill(blueprint, weights)

    @jax.jit
    def separate_blocks(weights: Arrays) -> Any:
        cast = [name for name, spec in specs.items() if spec.is_matrix and spec.dtype is None]
        return (
            fill(blueprint, weights | {name: weights[name].astype(execution.dtype) for name in cast}).unstacked().blocks
        )

    return dataclasses.replace(fill(blueprint, weights), blocks=separate_blocks(weights), stacks=())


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
