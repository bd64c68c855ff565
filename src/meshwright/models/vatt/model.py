"""VATT (Akbari et al. 2021): a tower each for video, sound and text, and the two spaces in which they meet."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from meshwright.config.contrastive import ClipFormat
from meshwright.kernels.relative import NUM_BUCKETS, both_ways
from meshwright.models.vatt.backbone import Backbone
from meshwright.models.vatt.config import BackboneShape, VattConfig
from meshwright.models.vatt.pretrained_towers import InflatedTower, SentenceTower
from meshwright.nn.batch_norm import BatchNorm
from meshwright.nn.colour import jitter
from meshwright.nn.encoder import AttentionMask, Dropout
from meshwright.nn.linear import Linear, linear
from meshwright.nn.norm import Norm, layer_norm
from meshwright.nn.sublayers import Hidden
from meshwright.nn.weights import Arrays, module, named, static, weight
from meshwright.parallel.sharding import Axis, Execution

Modality = Literal["video", "audio", "text"]
MODALITIES: tuple[Modality, ...] = ("video", "audio", "text")
Vectors = Float[Array, "batch count width"]
_FARTHEST_WORD = 64


def token_grid(modality: Modality, config: VattConfig, clip: ClipFormat) -> tuple[int, ...]:
    """The tokens of a clip along each axis that has a table of positions."""
    frames, side = config.video_patch
    return {
        "video": (clip.frames // frames, clip.image_size // side, clip.image_size // side),
        "audio": (-(-clip.samples // config.audio_patch),),
        "text": (clip.words,),
    }[modality]


def shape_of(modality: Modality, config: VattConfig) -> BackboneShape:
    return config.video if config.shared else getattr(config, modality)


def width_of(modality: Modality, config: VattConfig) -> int:
    """Of what its tower gives."""
    start = config.head_start
    pretrained = {"video": start.video, "text": start.text}.get(modality)
    return pretrained.embedding_width if pretrained else shape_of(modality, config).width


def _tower(modality: Modality, config: VattConfig, clip: ClipFormat) -> "Tower | InflatedTower | SentenceTower":
    if modality == "video" and config.head_start.video:
        return InflatedTower.blueprint(config, clip)
    if modality == "text" and config.head_start.has_text:
        return SentenceTower.blueprint(config.head_start)
    return Tower.blueprint(modality, config, clip)


@module
class Tower:
    """Where the backbone is shared, a tower has none, but a layer `before` and `after` it."""

    words: Float[Array, "vocab word_width"] | None
    tokeniser: Linear
    positions: list[Float[Array, "places width"]]
    position_norm: Norm | None
    offsets: Float[Array, "buckets heads"] | None
    leading: Float[Array, " width"]
    before: Linear | None
    backbone: Backbone | None
    after: Linear | None

    @classmethod
    def blueprint(cls, modality: Modality, config: VattConfig, clip: ClipFormat) -> Self:
        shape = shape_of(modality, config)
        frames, side = config.video_patch
        embed = Axis("embed", shape.width)
        is_text = modality == "text"
        inputs = {"video": frames * side**2 * 3, "audio": config.audio_patch, "text": config.word_width}[modality]
        relative = is_text and not config.shared
        around = linear(embed, Axis("features", shape.width)) if config.shared else None
        return cls(
            weight(Axis("vocab", config.vocab_size), Axis("embed", inputs), std=1, table=True) if is_text else None,
            linear(Axis("features", inputs), embed),
            [
                weight(Axis("positions", size), Axis("features", shape.width), std=0.02, table=True)
                for size in (() if relative else token_grid(modality, config, clip))
            ],
            None if relative else layer_norm(shape.width),
            weight(Axis("positions", NUM_BUCKETS), Axis("heads", shape.heads), std=1, table=True) if relative else None,
            weight(Axis("features", shape.width), std=0.02),
            around,
            None if config.shared else Backbone.blueprint(shape, config.exact_gelu),
            around,
        )

    @property
    def tokenising_size(self) -> int:
        """The multiply-adds that make a token."""
        return self.tokeniser.weight.size

    def __call__(
        self,
        patches: Float[Array, "batch seq values"] | Int[Array, "batch seq"],
        kept: Int[Array, "batch fewer"] | None,
        shared: Backbone | None,
        dropout: Dropout,
        execution: Execution,
    ) -> Float[Array, "batch 1 width"]:
        """DropToken: only the tokens that are `kept` are embedded at all."""
        x = self._tokens(patches, kept, execution)
        mask: AttentionMask = (None, None)
        x = dropout.at(0)(x)
        if self.before:
            x = jax.nn.gelu(self.before(x, execution))
        x = jnp.concatenate([jnp.broadcast_to(self.leading.astype(x.dtype), (len(x), 1, x.shape[2])), x], 1)
        if self.words is not None:
            bias = None if self.offsets is None else both_ways(self.offsets, x.shape[1], _FARTHEST_WORD)
            mask = (jnp.pad(patches > 0, ((0, 0), (1, 0)), constant_values=True), bias)
        backbone = self.backbone or shared
        assert backbone is not None
        x = backbone(execution.constrain(x, "batch", "seq", "features"), mask, dropout, execution)
        return (jax.nn.gelu(self.after(x, execution)) if self.after else x).astype(jnp.float32)

    def _tokens(self, patches: jax.Array, kept: jax.Array | None, execution: Execution) -> Hidden:
        if self.words is not None:
            vectors = execution.constrain(self.words[patches].astype(execution.dtype), "batch", "seq", "features")
            x = jax.nn.gelu(self.tokeniser(vectors, execution))
        else:
            patches = patches if kept is None else jnp.take_along_axis(patches, kept[:, :, None], 1)
            x = self.tokeniser(patches.astype(execution.dtype), execution)
        if self.position_norm is None:
            return x
        places = self.positions[0]
        for table in self.positions[1:]:
            places = (places[:, None] + table[None]).reshape(-1, table.shape[1])
        places = self.position_norm(places).astype(x.dtype)
        return x + (places[None] if kept is None else places[kept])


@module
class CommonSpaces:
    """Video meets sound in the wider space, and from there goes on to meet text in the narrower one.

    Towers that are from one pretrained model meet as they are, so that what it knows is kept.
    """

    video_hidden: Linear
    hidden_norm: BatchNorm
    video_to_audio: Linear
    audio_norm: BatchNorm
    video_to_text: Linear | None
    text_norm: BatchNorm | None
    audio: Linear
    text: Linear | None
    sentence_norm: BatchNorm | None  # A frozen encoder's vectors are all much alike, until their mean is taken away.

    @classmethod
    def blueprint(cls, config: VattConfig) -> Self:
        video, audio, text = (Axis("embed", width_of(each, config)) for each in MODALITIES)
        aligned = config.head_start.aligned
        wide = Axis("features", config.video_audio_width)
        narrow = Axis("features", config.video_text_width)
        return cls(
            linear(video, wide, bias=False),
            BatchNorm.blueprint(wide),
            linear(Axis("embed", wide.size), wide, bias=False),
            BatchNorm.blueprint(wide),
            None if aligned else linear(Axis("embed", wide.size), narrow, bias=False),
            None if aligned else BatchNorm.blueprint(narrow),
            linear(audio, wide),
            None if aligned else linear(text, narrow),
            BatchNorm.blueprint(Axis("features", text.size)) if config.head_start.has_text and not aligned else None,
        )

    def video(
        self, x: Vectors, present: Float[Array, " batch"] | None, execution: Execution
    ) -> tuple[Float[Array, "batch count wide"], Float[Array, "batch count narrow"], Arrays]:
        """Towards sound, towards text, and the statistics of the clips that are `present`."""
        measured = {}
        hidden, measured["hidden_norm"] = self.hidden_norm(self.video_hidden(x, execution), present, alike=True)
        wide = self.video_to_audio(jax.nn.relu(hidden), execution)
        wide, measured["audio_norm"] = self.audio_norm(wide, present, alike=True)
        narrow = x
        if self.video_to_text and self.text_norm:
            narrow = self.video_to_text(jax.nn.relu(wide), execution)
            narrow, measured["text_norm"] = self.text_norm(narrow, present, alike=True)
        return wide, narrow, named({"spaces": measured})

    def sentences(
        self, x: Vectors, present: Float[Array, "batch count"] | None, execution: Execution
    ) -> tuple[Float[Array, "batch count narrow"], Arrays]:
        """With the statistics of those that are `present`."""
        measured = {}
        if self.sentence_norm:
            rows = x.reshape(-1, 1, x.shape[2])
            weights = None if present is None else present.ravel()
            rows, measured["sentence_norm"] = self.sentence_norm(rows, weights, alike=True)
            x = rows.reshape(x.shape)
        return self.text(x, execution) if self.text else x, named({"spaces": measured})


@module
class Vatt:
    """With `spaces` and all three towers, or with one tower and a classifier's `head`."""

    towers: dict[str, Tower | InflatedTower | SentenceTower]
    shared: Backbone | None
    spaces: CommonSpaces | None
    head: Linear | None
    config: VattConfig = static()
    clip: ClipFormat = static()

    @classmethod
    def blueprint(cls, config: VattConfig, clip: ClipFormat, only: Modality | None = None, classes: int = 0) -> Self:
        width = Axis("embed", width_of(only or "video", config))
        return cls(
            {each: _tower(each, config, clip) for each in ((only,) if only else MODALITIES)},
            Backbone.blueprint(config.video, config.exact_gelu) if config.shared else None,
            None if only else CommonSpaces.blueprint(config),
            Linear.blueprint(width, Axis("classes", classes), bias=True, std=0.01) if only else None,
            config,
            clip,
        )

    def encode(
        self,
        modality: Modality,
        x: jax.Array,
        execution: Execution,
        kept: Int[Array, "batch fewer"] | None = None,
        dropout: Dropout | None = None,
    ) -> Float[Array, "batch 1 width"]:
        """`x` is `[batch, frames, side, side, 3]` or `[batch, samples]`, from -1 to 1, or words with 0 for padding."""
        with jax.named_scope(modality):
            dropout = (dropout or Dropout()).at(MODALITIES.index(modality))
            tower: Any = self.towers[modality]
            return tower(self._patches(modality, x), kept, self.shared, dropout, execution)

    def outputs(self, modality: Modality, x: jax.Array, execution: Execution) -> Arrays:
        """A classifier's logits, or else the vectors of video or of sound."""
        features = self.encode(modality, x, execution)
        if self.spaces is None:
            assert self.head is not None
            return {"logits": self.head(features, execution)[:, 0]}
        if modality == "audio":
            return {"audio": self.spaces.audio(features, execution)[:, 0]}
        wide, narrow, _ = self.spaces.video(features, None, execution)
        return {"video_for_audio": wide[:, 0], "video_for_text": narrow[:, 0]}

    def embed_text(self, tokens: Int[Array, "batch seq"], execution: Execution) -> Float[Array, "batch narrow"]:
        assert self.spaces is not None
        vectors, _ = self.spaces.sentences(self.encode("text", tokens, execution), None, execution)
        return vectors[:, 0]

    def logit_terms(self) -> tuple[float, float]:
        """What a cosine is multiplied by, at the paper's temperature, and what is then added."""
        return 1 / 0.07, 0.0

    def _patches(self, modality: Modality, x: jax.Array) -> jax.Array:
        grid = token_grid(modality, self.config, self.clip)
        if modality == "audio":
            return jnp.pad(x, ((0, 0), (0, -x.shape[1] % self.config.audio_patch))).reshape(len(x), *grid, -1)
        if modality == "text":
            return x
        frames, side = self.config.video_patch
        x = x.reshape(len(x), grid[0], frames, grid[1], side, grid[2], side * 3).transpose(0, 1, 3, 5, 2, 4, 6)
        return x.reshape(len(x), -1, frames * side * side * 3)


def pixels_of(frames: jax.Array, colours: jax.Array | None = None) -> jax.Array:
    """From bytes to the range from -1 to 1."""
    pixels = frames.astype(jnp.float32) / 255
    if colours is not None:
        pixels = jitter(pixels.reshape(*frames.shape[:2], -1, 3), colours).reshape(frames.shape)
    return 2 * pixels - 1
