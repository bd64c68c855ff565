"""Tiny models, tokenizers and texts that need neither torch nor a download."""

import functools
import json
import random

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import meshwright
from meshwright.models.decoder.hub_config import hub_family, read_config
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import named
from meshwright.store.safetensors_writing import write_weights

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"  # A real one.
VOCAB_SIZE = 331  # A prime, so that it divides by no mesh.
SPECIAL = ["<s>", "</s>", "<turn>", "<done>"]
BOS, EOS, TURN, DONE = range(4)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
LLAMA = {
    "model_type": "llama",
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 128}
WORDS = "the keeper lit a lamp and rang his bell while gulls circled over grey water until morning came".split()  # noqa: SIM905


def prose(num_words, seed=0):
    chosen = random.Random(seed).choices(WORDS, k=num_words)
    return "".join(word + (".\n" if index % 9 == 8 else " ") for index, word in enumerate(chosen))


@functools.cache
def _tokenizer_json(bos, style):
    backend = tokenizers.Tokenizer(models.BPE())
    if style == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 6, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([prose(2000)], trainer)
    if style == "prepend":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return backend.to_str()


def save_tokenizer(folder, *, bos=True, style="bytes", template=TEMPLATE):
    """`style` is `bytes`, as in GPT-2, or one of SentencePiece's two: `metaspace` and `prepend`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_tokenizer_json(bos, style))
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def random_weights(blueprint, seed=0):
    """Biases, norm scales and adapters too, which a fresh model would leave at 0 or 1."""
    generator = np.random.default_rng(seed)
    return {
        name: (spec.mean + 0.1 * generator.standard_normal(spec.shape)).astype(np.float32)
        for name, spec in named(blueprint).items()
    }


def decoder_config(values):
    return read_config({"vocab_size": VOCAB_SIZE, **values}, "test")


def save_model(folder, values, *, dtype=np.float32, edit=None, **tokenizer_options):
    save_tokenizer(folder, **tokenizer_options)
    values = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, **values}
    (folder / "config.json").write_text(json.dumps(values))
    config = decoder_config(values)
    weights = random_weights(Decoder.blueprint(config))
    if edit:
        edit(weights)
    write_weights(folder, hub_family(values).tensors(config), lambda names: weights, dtype)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(contents)]


def finetune(model, data, out, settings=None, **options):
    """A short run on one device, without the samples and validation that would each need a compile."""
    quick = {"samples.max_tokens": 0, "data.validation_fraction": 0, **(settings or {})}
    options = {"steps": 4, "batch_size": 4, "seq_len": 32, "lr": 1e-3, "cpu_devices": 1, **options}
    return meshwright.finetune(model, data, out=out, settings=quick, **options)


def metrics(run, key="loss"):
    return [json.loads(line).get(key) for line in (run / "metrics.jsonl").read_text().splitlines()]
