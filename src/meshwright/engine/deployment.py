"""A model on its devices, with the engines that run it. Generating, serving and evaluating all start here."""

import threading
from collections.abc import Mapping, Sequence
from typing import Literal

from jax.sharding import Mesh

from meshwright.engine.engine import Engine
from meshwright.engine.model_drafter import ModelDrafter
from meshwright.engine.ngram_drafter import NgramDrafter
from meshwright.engine.placement import Placement
from meshwright.engine.prompts import Prepared, Prompt, PromptEncoder, Variables
from meshwright.engine.replicas import Replicas
from meshwright.engine.reply_options import ReplyOptions
from meshwright.engine.request import Request
from meshwright.engine.resident import Resident
from meshwright.engine.runner import Runner
from meshwright.engine.serving import Serving
from meshwright.engine.shapes import Shapes
from meshwright.engine.speculation import Drafter
from meshwright.errors import InputError, OptionError, suggest
from meshwright.io.terminal import warn
from meshwright.models.decoder.adapters import Adapter, blueprint_with
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.model import Decoder
from meshwright.nn.adapter_bank import banks
from meshwright.nn.weights import bytes_per_device, named
from meshwright.parallel import hosts
from meshwright.parallel.devices import Hardware
from meshwright.text.messages import Chat

_LEAST_CACHE_TOKENS = 2048
_LEAST_DRAFT_COST = 0.05  # However small a model is, its step has to be started.


class Deployment:
    def __init__(
        self,
        model: DecoderModel,
        hardware: Hardware,
        *,
        dtype: str | None = None,
        quantize: str | None = None,
        mesh: str | None = None,
        allow_special_tokens: bool = False,
        adapters: Mapping[str, Adapter] | None = None,
        draft: DecoderModel | Literal["ngram"] | None = None,
    ) -> None:
        self.model = model
        self.config = model.config
        self.tokenizer = model.tokenizer
        self.adapters = adapters = adapters or {}
        for note in model.notes:
            warn(note)
        tokenizers = [(None, self.tokenizer), *((name, each.tokenizer) for name, each in adapters.items())]
        self._encoders = {
            name: PromptEncoder(each, model.config.vocab_size, allow_special_tokens, number)
            for number, (name, each) in enumerate(tokenizers)
        }
        for name, encoder in self._encoders.items():
            if name and encoder.tokenizer.fingerprint == self.tokenizer.fingerprint:
                encoder.share_grammars(self._encoders[None])

        # Several hosts each take a copy of the model if it fits, or else hold one together.
        try:
            placement = Placement.choose(model.config, hardware.local(), mesh, dtype, quantize)
        except InputError:
            placement = Placement.choose(model.config, hardware, mesh, dtype, quantize)
        placement = placement.tried(on_all_hosts=hardware.num_hosts > 1)
        self.num_copies = hardware.num_hosts // placement.hardware.num_hosts
        if hardware.num_hosts > 1:
            with hosts.together():
                fingerprint = model.weights.fingerprint()[:12]
            hosts.agree({"the model's fingerprint": fingerprint, "the placement": placement.description})
        if adapters:
            weights = named(banks(blueprint_with(placement.blueprint, list(adapters.values()))))
            execution = placement.execution
            placement = placement.holding_too(bytes_per_device(weights, execution.mesh.shape, execution.dtype))
        self._resident = Resident(model, placement, list(adapters.values()))

        self._speculates = draft is not None
        self._draft: Resident | None = None
        if isinstance(draft, DecoderModel):
            _check_draft(draft, model)
            placement = placement.beside(draft.config, quantize)
            assert placement.draft
            self._draft = Resident(draft, placement.draft)
        self.placement = placement
        self._shared: Serving | None = None
        self._shared_tokens = 0
        self._making = threading.Lock()

    @property
    def blueprint(self) -> Decoder:
        """The model as it is held."""
        return self._resident.blueprint

    @property
    def weight_bytes(self) -> int:
        """On each device."""
        return self._resident.num_bytes + (self._draft.num_bytes if self._draft else 0)

    def encoder(self, adapter: str | None = None) -> PromptEncoder:
        if adapter not in self._encoders:
            fix = suggest(str(adapter)[:80], self.adapters) if self.adapters else "Load the model with adapters."
            raise OptionError("adapter", f"There is no adapter {str(adapter)[:80]!r}.", fix)
        return self._encoders[adapter]

    def encode(self, prompt: Prompt | Chat, context: int | None = None, variables: Variables = None) -> list[int]:
        """`variables` are for the chat template."""
        return self.prepare(prompt, ReplyOptions(variables=variables or {}), context).ids

    def prepare(self, prompt: Prompt | Chat, options: ReplyOptions, context: int | None = None) -> Prepared:
        return self.encoder(options.adapter).prepare(prompt, options, context or self.config.max_positions)

    def new_engine(self, max_batch: int, cache_tokens: int) -> Serving:
        """The two sizes are of each copy of the model."""
        engines = [self._engine_on(mesh, max_batch, cache_tokens) for mesh in self.placement.copies]
        return Replicas(engines) if len(engines) > 1 else engines[0]

    def _engine_on(self, mesh: Mesh, max_batch: int, cache_tokens: int) -> Engine:
        copy = self._resident.on(mesh)
        drafter = self._drafter(mesh, max_batch, cache_tokens) if self._speculates else None
        return Engine(copy.shapes, copy.load, self.tokenizer, copy.execution, max_batch, cache_tokens, drafter)

    def _drafter(self, mesh: Mesh, max_batch: int, cache_tokens: int) -> Drafter:
        if not self._draft:
            return NgramDrafter()
        copy = self._draft.on(mesh)
        shapes = Shapes.of(copy.shapes.config, copy.execution.platform, max_batch, cache_tokens)
        runner = Runner(copy.shapes, copy.execution, shapes, self.tokenizer.vocab_size, copy.load)
        return ModelDrafter(runner, max(_LEAST_DRAFT_COST, self._draft.num_bytes / self._resident.num_bytes))

    def engine(self, longest: int, count: int) -> Serving:
        """One for `count` sequences of up to `longest` tokens. Its cache grows with need, and outlasts the call."""
        placement = self.placement
        longest = min(longest, self.config.max_positions)
        max_batch = placement.default_max_batch
        wanted = max(_LEAST_CACHE_TOKENS, 1 << (longest * min(count, max_batch) - 1).bit_length())
        wanted = min(wanted, placement.default_cache_tokens(max_batch))
        with self._making:  # Or threads that come together would each make one.
            if self._shared is None or wanted > self._shared_tokens:
                self._shared = self.new_engine(max_batch, wanted)
                self._shared_tokens = wanted
            return self._shared

    def engine_for(self, requests: Sequence[Request]) -> Serving:
        engine = self.engine(max((len(each.prompt) + each.max_tokens for each in requests), default=1), len(requests))
        for request in requests:
            engine.check_fits(request)
        return engine


def _check_draft(draft: DecoderModel, model: DecoderModel) -> None:
    fix = "Name a smaller model of the same family, or use --speculate ngram."
    if draft.config.is_recurrent:
        raise InputError(
            f"The draft model {draft.reference} has recurrent layers, which cannot take a guess back.", fix
        )
    reads_all = draft.config.vocab_size >= min(model.config.vocab_size, model.tokenizer.vocab_size)
    if not (reads_all and draft.tokenizer.spells_like(model.tokenizer)):
        raise InputError(f"The draft model {draft.reference} has another vocabulary than the model.", fix)
