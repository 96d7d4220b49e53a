"""A small tokenizer, and a text model whose results would change with any padding that it did not mask."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.text import expected, parse

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree"]
POSITIONS, WIDTH = 40, 8


def tokenizer(words=WORDS):
    vocabulary = {token: number for number, token in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", *words])}
    made = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    pair, special = "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    made.post_processor = processors.TemplateProcessing(single="[CLS] $A [SEP]", pair=pair, special_tokens=special)
    return made


def write_tokenizer(folder, words=WORDS, **config):
    folder.mkdir(exist_ok=True)
    tokenizer(words).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": POSITIONS} | config))
    return folder


def encoder(shape="N, L", mask="attention_mask"):
    """One layer of attention, with `POSITIONS` positions."""
    inputs = ", ".join(f"int64[{shape}] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    body = """
        length = Shape <start = 1> (input_ids)
        w = Gather(words, input_ids) t = Gather(types, token_type_ids) p = Slice(positions, zero, length, zero)
        wt = Add(w, t) x = Add(wt, p) keys = Transpose <perm = [0, 2, 1]> (x) scores = MatMul(x, keys)
        mask = Cast <to = 1> (attention_mask) masks = Unsqueeze(mask, one) off = Sub(masks, unit) bias = Mul(off, large)
        masked = Add(scores, bias) weights = Softmax(masked) last_hidden_state = MatMul(weights, x)
    """
    tables = {"words": (4 + len(WORDS), WIDTH), "types": (2, WIDTH), "positions": (POSITIONS, WIDTH)}
    graph = f"({inputs}) => (float[{shape}, {WIDTH}] last_hidden_state) {{ {body} }}"
    return parse(graph.replace("attention_mask", mask), **tables, zero=[0], one=[1], unit=1.0, large=1e4)


def hidden_states(text, max_length=POSITIONS, side="right"):
    """Of one text or pair alone, without padding, by ONNX Runtime."""
    (made := tokenizer()).enable_truncation(max_length, direction=side)
    (tokens,) = made.encode_batch([text])
    rows = tokens.ids, tokens.attention_mask, tokens.type_ids
    return expected(encoder(), *(np.array([row]) for row in rows))[0][0]


def sentences(lengths):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, length)) for length in lengths]


def table(file, **columns):
    pq.write_table(pa.table(columns), file)
    return file
