"""A model on its devices, with the engines that run it. Generating, serving and evaluating all start here."""

import functools
import threading
from collections.abc import Sequence

from meshwright.engine.engine import Engine
from meshwright.engine.placement import Placement
from meshwright.engine.prompts import Prompt, PromptEncoder, Variables
from meshwright.engine.request import Request
from meshwright.errors import InputError
from meshwright.io.terminal import warn, working
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.forms import load_packed, packed
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import abstract, bytes_per_device, fill, named
from meshwright.parallel import hosts
from meshwright.parallel.devices import Hardware
from meshwright.parallel.sharding import Execution
from meshwright.text.messages import Chat

_LEAST_CACHE_TOKENS = 2048


class _LazyWeights:
    """Read at first use, so that a bad prompt is refused at once, and programs compile meanwhile."""

    def __init__(self, model: DecoderModel, blueprint: Decoder, execution: Execution) -> None:
        self._model = model
        self._blueprint = blueprint
        self._execution = execution
        self._decoder: Decoder | None = None
        self._loading = threading.Lock()

    def __call__(self) -> Decoder:
        with self._loading, working("Loading", "the weights"):
            self._decoder = self._decoder or self._load()
            return self._decoder

    def _load(self) -> Decoder:
        execution = self._execution
        if execution.native_products:
            return load_packed(self._model.weights, self._blueprint, execution)
        return fill(self._blueprint, self._model.load(named(self._blueprint), execution.mesh, execution.dtype))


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
    ) -> None:
        self.model = model
        self.config = model.config
        self.tokenizer = model.tokenizer
        for note in model.notes:
            warn(note)
        self._encoder = PromptEncoder(self.tokenizer, model.config.vocab_size, allow_special_tokens)
        # Several hosts each take a copy of the model if it fits, or else hold one together.
        try:
            self.placement = Placement.choose(model.config, hardware.local(), mesh, dtype, quantize)
        except InputError:
            self.placement = Placement.choose(model.config, hardware, mesh, dtype, quantize)
        self.placement = self.placement.tried(on_all_hosts=hardware.num_hosts > 1)
        self.num_copies = hardware.num_hosts // self.placement.hardware.num_hosts
        if hardware.num_hosts > 1:
            with hosts.together():
                fingerprint = model.weights.fingerprint()[:12]
            hosts.agree({"the model's fingerprint": fingerprint, "the placement": self.placement.description})
        self._shared: Engine | None = None
        self._shared_tokens = 0
        self._making = threading.Lock()

    @functools.cached_property
    def blueprint(self) -> Decoder:
        """The model as it is held. The native kernels widen bfloat16 exactly, so what is stored in it stays so."""
        execution = self.placement.execution
        in_bfloat16 = self.model.weights.in_bfloat16() or execution.dtype == "bfloat16"  # This downloads the weights.
        return packed(self.placement.blueprint, in_bfloat16) if execution.native_products else self.placement.blueprint

    @functools.cached_property
    def _weights(self) -> _LazyWeights:
        return _LazyWeights(self.model, self.blueprint, self.placement.execution)

    @property
    def weight_bytes(self) -> int:
        """On each device."""
        execution = self.placement.execution
        return bytes_per_device(named(self.blueprint), execution.mesh.shape, execution.dtype)

    def encode(self, prompt: Prompt | Chat, context: int | None = None, variables: Variables = None) -> list[int]:
        """`variables` are for the chat template."""
        return self._encoder(prompt, context or self.config.max_positions, variables)

    def new_engine(self, max_batch: int, cache_tokens: int) -> Engine:
        execution = self.placement.execution
        shapes = fill(self.blueprint, abstract(named(self.blueprint), execution.mesh, execution.dtype))
        return Engine(shapes, self._weights, self.tokenizer, execution, max_batch, cache_tokens)

    def engine(self, longest: int, count: int) -> Engine:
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

    def engine_for(self, requests: Sequence[Request]) -> Engine:
        engine = self.engine(max((len(each.prompt) + each.max_tokens for each in requests), default=1), len(requests))
        for request in requests:
            engine.check_fits(request)
        return engine
