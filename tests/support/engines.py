"""Models and references that the tests of the engine share, so that each program compiles once."""

import contextlib
import dataclasses
import functools
import itertools

import jax
import numpy as np
import tokenizers

from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import fill, named
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from meshwright.registry import deploy
from tests.support import tiny


@functools.cache
def deployed(folder, **options):
    return deploy(folder, **options)


@functools.cache
def _forward(folder):
    deployment = deployed(folder)
    execution = Execution(build_mesh(MeshShape(), jax.devices("cpu")[:1]), attention="plain")
    blueprint = Decoder.blueprint(deployment.config)
    model = fill(blueprint, deployment.model.load(named(blueprint), execution.mesh, np.float32))
    forward = jax.jit(
        lambda model, tokens: jax.nn.log_softmax(model.head.logits(model(tokens, execution)[0], execution))
    )
    return functools.partial(forward, model), deployment.config.max_positions


def uncached_logprobs(folder, tokens):
    """From training's forward pass, which knows nothing of pages or batches."""
    forward, context = _forward(folder)
    padded = np.array([[*tokens, *[0] * context][:context]], np.int32)
    return np.asarray(forward(padded))[0, : len(tokens), : tiny.VOCAB_SIZE]


@contextlib.contextmanager
def puppet(engine, reply_to):
    """Has the model write `reply_to(the prompt's text)` and stop, as far as any grammar lets it.

    The real step runs, and a bias at each place makes the script's token the likeliest.
    """
    tokenizer = engine.tokenizer
    scripts = {}

    def biased(position, length):
        prompt = tuple(position.request.prompt)
        if prompt not in scripts:
            scripts[prompt] = tokenizer.encode_rendered(reply_to(tokenizer.decode(prompt)), opening=False)
        token = [*scripts[prompt], tokenizer.eos][min(length - len(prompt), len(scripts[prompt]))]
        return position._replace(request=dataclasses.replace(position.request, logit_bias={token: 100}))

    def start(chunks, size, positions, real=engine.runner.start):
        lengths = [chunk.start + offset + 1 for chunk in chunks for offset in range(len(chunk.tokens))]
        return real(chunks, size, [biased(each, lengths[each.place]) for each in positions])

    engine.runner.start = start
    try:
        yield
    finally:
        del engine.runner.start


def scripted(folder, text, then=tiny.EOS):
    """A model that answers any prompt with `text` and then one more token, and has the shapes of `tiny.LLAMA`.

    Its layers add nothing, and its head maps each token of the script to the next, so none may occur twice.
    """
    tiny.save_tokenizer(folder)
    ids = [*tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[1:], then]
    assert len(set(ids)) == len(ids) < 48

    def edit(weights):
        for name, array in weights.items():
            array.fill(name == "final_norm.weight")
        weights["embedding"][:, 0], weights["head_weight"][ids[0], 0] = 1, 5
        for place, (token, following) in enumerate(itertools.pairwise(ids), 1):
            weights["embedding"][token], weights["head_weight"][following, place] = np.eye(48)[place], 5

    return tiny.save_model(folder, tiny.LLAMA | {"tie_word_embeddings": False}, edit=edit)
