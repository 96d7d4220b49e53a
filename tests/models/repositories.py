"""The files of small repositories that have their own ONNX model."""

import json

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from tests.support.text import parse

WORDS = ["[PAD]", "[UNK]", "a", "b", "c", "query"]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 4), np.float32)
VIT = {"image_processor_type": "ViTImageProcessor", "size": 6}


def as_files(files):
    """None leaves a file out, and what is not bytes becomes JSON."""
    given = {name: content for name, content in files.items() if content is not None}
    return {name: x if isinstance(x, bytes) else json.dumps(x).encode() for name, x in given.items()}


def scaling(factor=1.0):
    """With the factor 1, its result shows what reached the model."""
    graph = "(float[N, 3, H, W] pixel_values) => (float[N, 3, H, W] output) { output = Mul(pixel_values, factor) }"
    return parse(graph, factor=float(factor))


def for_images(processor=VIT, factor=1, **others):
    files = {"model.onnx": scaling(factor).SerializeToString(), "preprocessor_config.json": processor}
    return as_files(files | {"config.json": {"model_type": "vit"}} | others)


def modules(*kinds):
    return [{"path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"} for n, kind in enumerate(kinds)]


def for_sentences(**others):
    """Each token's result is its row of `TABLE`."""
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(lowercase=False),
        pre_tokenizers.Whitespace(),
    )
    ports = "(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, L, 4] last_hidden_state)"
    files = {
        "onnx/model.onnx": parse(
            f"{ports} {{ last_hidden_state = Gather(t, input_ids) }}", t=TABLE
        ).SerializeToString(),
        "tokenizer.json": tokenizer.to_str().encode(),
        "config.json": {"model_type": "bert", "max_position_embeddings": 16},
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
        "sentence_bert_config.json": {"max_seq_length": 3},
    }
    return as_files(files | others)


def tokens(text):
    return TABLE[[WORDS.index(word) for word in text.split()]]
