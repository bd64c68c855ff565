"""Small vision transformers with random weights, as transformers saves them, and what it computes from a file on."""

import json
import os
from pathlib import Path

import av
import filelock
import numpy as np
import pytest
import tokenizers
from PIL import Image, ImageOps

from tests.support.references import require

SAMPLES = Path("/usr/share/forensics-samples/original-files")
SENTENCES = ["A red wall.", "a photo of a green wall", "blue"]
_WORDS = ["<pad>", "<unk>", ".", "a", "red", "green", "blue", "yellow", "wall", "photo", "of", "this", "is", "<end>"]
_STACK = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_VISION = {**_STACK, "image_size": 40, "patch_size": 8}
_TEXT = {**_STACK, "vocab_size": len(_WORDS), "max_position_embeddings": 16, "bos_token_id": 0, "pad_token_id": 0}
_TEXT["eos_token_id"] = len(_WORDS) - 1
_CLIP = {"vision_config": _VISION, "text_config": _TEXT | {"hidden_size": 16}, "projection_dim": 24}
_SIGLIP = {"vision_config": _VISION, "text_config": _TEXT}
_NAFLEX = {"vision_config": _STACK | {"patch_size": 8, "num_patches": 16}, "text_config": _TEXT}
_MIT = {"mit_hidden_size": 24, "mit_intermediate_size": 40, "mit_num_attention_heads": 2, "num_frames": 4}
_CLASSES = {"id2label": {0: "blue", 1: "green", 2: "red"}}
_DINO = {key: value for key, value in _VISION.items() if key != "intermediate_size"} | {"image_size": 56}
_XCLIP = _CLIP | {"vision_config": _VISION | _MIT, "prompt_num_attention_heads": 2}
_PATCHES = {"patch_size": 8, "max_num_patches": 25}
_SQUARE = {"size": {"height": 40, "width": 40}}
_CROPPED = {"size": {"shortest_edge": 47}, "crop_size": {"height": 40, "width": 40}}
# transformers' class and its config, then its processor's.
MODELS = {
    "vit": ("ViTForImageClassification", _VISION | _CLASSES, "ViT", _SQUARE),
    "vit-bare": ("ViTModel", _VISION | {"qkv_bias": False}, "ViT", _SQUARE),
    "dinov2": ("Dinov2Model", _DINO, "Bit", _CROPPED),
    "dinov2-gated": ("Dinov2ForImageClassification", _DINO | _CLASSES | {"use_swiglu_ffn": True}, "Bit", _CROPPED),
    "clip": ("CLIPModel", _CLIP, "CLIP", _CROPPED),
    "clip-classifier": ("CLIPForImageClassification", _CLIP | _CLASSES, "CLIP", _CROPPED),
    "siglip": ("SiglipModel", _SIGLIP, "Siglip", _SQUARE),
    "siglip-classifier": ("SiglipForImageClassification", _SIGLIP | _CLASSES, "Siglip", _SQUARE),
    "siglip2": ("Siglip2Model", _NAFLEX, "Siglip2", _PATCHES),
    "siglip2-classifier": ("Siglip2ForImageClassification", _NAFLEX | _CLASSES, "Siglip2", _PATCHES),
    "xclip": ("XCLIPModel", _XCLIP, "VideoMAE", _CROPPED),
}


def save(name, folder):
    torch, transformers = require("torch"), require("transformers")
    class_name, values, processor, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**values))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)
    if "text_config" in values:
        _save_tokenizer(folder)
    return folder


def _save_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(_WORDS)}, "<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    end = [("<end>", len(_WORDS) - 1)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", special_tokens=end)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "model_input_names": ["input_ids"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def saver(scratch):
    """With MESHWRIGHT_TEST_REFERENCES set they are kept there, for an environment that has no torch."""
    root = Path(os.environ.get("MESHWRIGHT_TEST_REFERENCES", scratch)) / "vits"
    root.mkdir(parents=True, exist_ok=True)

    def folder(name):
        with filelock.FileLock(root / f"{name}.lock"):
            return root / name if (root / name).exists() else save(name, root / "partial" / name).rename(root / name)

    return folder


def real(*names):
    if not SAMPLES.exists():
        pytest.skip("needs Debian's forensics-samples-files")
    return [SAMPLES / name for name in names]


def photographs():
    return real("pic1/IMG_1054.JPG", "pic1/IMG-20191006-WA0002.jpg", "pic2/IMG_20200124_231153.jpg")


def middle_frames(path, count):
    """What is on screen in the middle of each of `count` equal parts."""
    with av.open(str(path)) as file:
        origin = (file.start_time or 0) / av.time_base
        length = max(float((each.pts + each.duration) * each.time_base) for each in file.demux() if each.size) - origin
    with av.open(str(path)) as file:
        frames = [
            (frame.time - origin, np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
            for frame in file.decode(video=0)
        ]
    times = (np.arange(count) + 0.5) * length / count
    return [Image.fromarray([pixels for start, pixels in frames if start <= time + 1e-3][-1]) for time in times]


class Theirs:
    def __init__(self, reference):
        torch, transformers = require("torch"), require("transformers")
        self.reference = str(reference)
        self.config = config = transformers.AutoConfig.from_pretrained(self.reference)
        self.is_classifier = "Classification" in str(config.architectures)
        auto = transformers.AutoModelForImageClassification if self.is_classifier else transformers.AutoModel
        self.model, self.loading = auto.from_pretrained(self.reference, dtype=torch.float32, output_loading_info=True)
        self.model.requires_grad_(False)
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(self.reference)
        named = settings.get("image_processor_type") or settings.get("feature_extractor_type") or "ViT"
        stem = named.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
        self.processor = getattr(transformers, f"{stem}ImageProcessorPil").from_pretrained(self.reference)

    def inputs(self, files):
        if self.config.model_type == "xclip":
            clips = [middle_frames(each, self.config.vision_config.num_frames) for each in files]
            return dict(self.processor(clips, return_tensors="pt"))
        images = [ImageOps.exif_transpose(Image.open(each)).convert("RGB") for each in files]
        return dict(self.processor(images, return_tensors="pt"))

    def tokens(self, sentences):
        transformers = require("transformers")
        is_small = self.config.text_config.vocab_size == len(_WORDS)
        kind = transformers.PreTrainedTokenizerFast if is_small else transformers.AutoTokenizer
        tokenizer = kind.from_pretrained(self.reference)
        length = self.config.text_config.max_position_embeddings
        return tokenizer(sentences, padding="max_length", max_length=length, return_tensors="pt")["input_ids"]

    def outputs(self, files, sentences=SENTENCES):
        """`logits`, unit `vectors` and unit `text`, as far as the model has them."""
        inputs = self.inputs(files)
        if self.is_classifier:
            return {"logits": self.model(**inputs).logits.numpy()}
        if not hasattr(self.config, "text_config"):
            return {"vectors": unit(self.model(**inputs).last_hidden_state[:, 0])}
        tokens = self.tokens(sentences)
        found = self.model(**inputs, input_ids=tokens)
        if self.config.model_type != "xclip":
            return {
                "logits": found.logits_per_image.numpy(),
                "vectors": unit(found.image_embeds),
                "text": unit(found.text_embeds),
            }
        text = self.model.get_text_features(tokens).pooler_output
        return {"logits": found.logits_per_video.numpy(), "vectors": unit(found.video_embeds), "text": unit(text)}


def unit(vectors):
    vectors = np.asarray(vectors)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))


def ours(model, files, sentences=SENTENCES):
    """As `Theirs.outputs`, of what `meshwright.load` gave. The logits are those of a softmax, less a constant."""
    encoder = model._jobs.encoder
    found = {}
    if encoder.model.has_head or encoder.model.reads_text:
        options = {} if encoder.model.has_head else {"labels": sentences, "template": "{}"}
        classes = model.classes if encoder.model.has_head else sentences
        predictions = model.predict(files, top=len(classes), **options)
        found["logits"] = np.log([[each.top[name] for name in classes] for each in predictions])
    if not encoder.model.has_head:
        embedded = model.embed(files, sentences=sentences if encoder.model.reads_text else ())
        found["vectors"] = getattr(embedded, encoder.searched)
        found |= {"text": embedded.text} if encoder.model.reads_text else {}
    return found


def largest_difference(found, expected):
    assert found.keys() == expected.keys()
    expected = expected | (
        {"logits": np.log(softmax(expected["logits"].astype(float)))} if "logits" in expected else {}
    )
    assert all(found[name].shape == expected[name].shape for name in found)
    return max(float(np.abs(found[name] - expected[name]).max()) for name in found)
