"""The engine's bookkeeping over long, crowded histories, with a runner that checks every page and state it is sent."""

import functools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.engine.ngram_drafter import NgramDrafter
from meshwright.engine.pages import Pools
from meshwright.engine.request import Request, Token
from meshwright.engine.shapes import Shapes
from meshwright.engine.speculation import Speculation
from tests.support import tiny
from tests.support.engines import deployed


def next_token(history):
    return tiny.EOS if history % 41 == 0 else 5 + history % 3


class CheckingRunner:
    """In the place of keys and states, it stores a hash of the tokens so far."""

    def __init__(self, shapes):
        self.shapes, self.pages, self.window_pages, self.states, self.earlier = shapes, {}, {}, {}, []

    def expect(self, *sizes, steered=False):
        """There is nothing to compile."""

    def clear(self):
        """A failed check ends the test."""

    def start(self, chunks, size, logit_positions):
        self.shapes.lay_out(chunks, size)
        if self.shapes.is_recurrent:
            written = [chunk.states[1] for chunk in chunks]
            assert len(set(written)) == len(written)
            assert all(read == own or read not in written for read, own in (chunk.states for chunk in chunks))
        histories = [history for chunk in chunks for history in self.feed(chunk)]
        ids = [each.forced if each.forced >= 0 else next_token(histories[each.place]) for each in logit_positions]
        self.earlier = ids or self.earlier
        return lambda: [Token(each, 0.0, {}) for each in ids]

    def feed(self, chunk):
        def place(pages, position):
            return pages[position // 16], position % 16

        histories = [0]
        for position in range(chunk.start):
            token, history = self.pages[place(chunk.pages, position)]
            assert history == hash((histories[-1], token))
            histories.append(history)
        if self.shapes.is_recurrent:
            assert self.states.get(chunk.states[0], 0) == histories[-1]
        for position, token in enumerate(chunk.tokens, chunk.start):
            token = self.earlier[-1 - token] if token < 0 else token
            histories.append(hash((histories[-1], token)))
            self.pages[place(chunk.pages, position)] = token, histories[-1]
            if self.shapes.window:
                self.window_pages[place(chunk.window_pages, position)] = histories[-1]
        if self.shapes.window:
            for position in range(max(0, chunk.start - self.shapes.window + 1), len(histories) - 1):
                assert self.window_pages[place(chunk.window_pages, position)] == histories[position + 1]
        if self.shapes.is_recurrent:
            self.states[chunk.states[1]] = histories[-1]
        return histories[chunk.start + 1 :]


class Oracle(NgramDrafter):
    """Guesses rightly, but for a slip now and then."""

    def __init__(self, chance):
        super().__init__()
        self.chance = chance

    def chances(self, sequence, most):
        return [1.0] * self.chance.choice([0, 1, most])

    def draft(self, counts):
        drafts = {}
        for sequence, count in counts.items():
            history = functools.reduce(lambda *pair: hash(pair), sequence.tokens, 0)
            drafts[sequence] = []
            for _ in range(count):
                drafts[sequence].append(next_token(history) if self.chance.random() < 0.9 else 5)
                history = hash((history, drafts[sequence][-1]))
        return drafts

    def learn(self, *outcome):
        """It knows already."""


def random_request(chance, common, earlier, context):
    """It may continue an earlier reply, as a chat's next turn does."""
    start = (
        chance.choice(earlier).tokens
        if earlier and chance.random() < 0.3
        else common[: chance.choice(range(0, 300, 16))]
    )
    prompt = [*start, *chance.choices(range(5, 8), k=chance.choice([1, 2, 40, 128]))][
        : context - chance.choice([0, 30])
    ]
    score_from = chance.randrange(1, len(prompt)) if len(prompt) > 1 and chance.random() < 0.2 else None
    return Request(prompt, chance.choice([0, 1, 3, 40, 150]), score_from=score_from)


@settings(max_examples=250)
@given(
    max_batch=st.sampled_from([1, 2, 8]),
    num_pages=st.sampled_from([10, 24, 200]),
    window=st.sampled_from([None, 1, 16, 17, 130]),
    is_recurrent=st.booleans(),
    guesses=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_every_step_reads_the_right_history_and_nothing_leaks(
    llama, max_batch, num_pages, window, is_recurrent, guesses, seed
):
    engine = deployed(llama).new_engine(1, 16)
    shapes = engine.shapes = Shapes("cpu", max_batch, min(600, 16 * num_pages), num_pages, window, is_recurrent)
    engine.context, engine.pools, engine.runner = shapes.context, Pools(shapes), CheckingRunner(shapes)
    chance = random.Random(seed)
    engine.speculation = Speculation(Oracle(chance), shapes) if guesses else None
    common, sequences, num_requests = chance.choices(range(5, 8), k=300), [], chance.randrange(1, 20)
    for _ in range(10_000):
        while len(sequences) < num_requests and chance.random() < 0.3:
            sequences.append(engine.submit(random_request(chance, common, sequences, shapes.context), lambda _: None))
        if sequences and chance.random() < 0.02:
            chance.choice(sequences).over = True  # Cancelled.
        engine.step()
        if len(sequences) == num_requests and not engine.busy:
            break
    assert not engine.busy
    for pool, fresh in zip(vars(engine.pools).values(), vars(Pools(shapes)).values(), strict=True):
        assert pool.num_available == fresh.num_available
    for sequence in sequences:
        history = 0
        for position, token in enumerate(sequence.tokens):
            assert position < len(sequence.request.prompt) or token == next_token(history)
            history = hash((history, token))
