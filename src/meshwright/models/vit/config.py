"""The shapes of the vision transformers. What else sets one apart follows from its `kind`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshwright.config.fields import NUMBER, Positive, Section
from meshwright.nn.mlp import Activation

Kind = Literal["vit", "dinov2", "clip", "siglip", "siglip2", "xclip"]  # transformers' `model_type`.
Size = Annotated[int, Field(ge=1, le=2**20), NUMBER]
Depth = Annotated[int, Field(ge=1, le=256), NUMBER]


class StackShape(Section):
    layers: Depth
    width: Size
    mlp: Size
    heads: Size
    activation: Activation
    epsilon: Positive

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"has a width of {self.width}, which {self.heads} heads do not divide")
        return self


class VisionShape(StackShape):
    patch_size: Size
    qkv_bias: bool = True
    gated: bool = False
    pooled: bool = False  # Whether it has SigLIP's attention pooling.
    position_side: Size | None = None  # Where the table of positions is resized for each image: its own side.


class TextShape(StackShape):
    vocab_size: Size
    length: Size
    end_token: int | None = None  # Where CLIP reads a sentence's vector. By default, at its largest id.


class VideoShape(Section):
    frames: Depth
    integration: StackShape  # Of the transformer over the frames' vectors.
    prompt_layers: Depth
    prompt_heads: Size
    prompt_activation: Activation


class VitConfig(Section):
    kind: Kind
    vision: VisionShape
    text: TextShape | None = None
    video: VideoShape | None = None
    projection: Size | None = None  # The width of the space that images share with text.

    @property
    def is_siglip(self) -> bool:
        return self.kind in ("siglip", "siglip2")

    @property
    def is_clip(self) -> bool:
        return self.kind in ("clip", "xclip")

    @property
    def num_leading(self) -> int:
        """Class tokens."""
        return int(not self.is_siglip)

    @property
    def embedding_width(self) -> int:
        return self.projection or self.vision.width

    def without_text(self) -> Self:
        """As transformers' classifiers have it."""
        vision = self.vision.model_copy(update={"pooled": False})
        return self.model_copy(update={"vision": vision, "text": None, "projection": None})
