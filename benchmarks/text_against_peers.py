"""`clserve run` against sentence-transformers: sentences of mixed length, from a CSV to embeddings in Parquet.

The model has the shape of all-MiniLM-L6-v2 and seeded weights, and its tokenizer is built here, so nothing is
downloaded. On the CPU both sides use fp32, and on a GPU fp16. The peer sorts by length, and gets its best batch size.
Each run is a new process, the sides are interleaved, and every embedding is checked. clserve's export and programs
are already in its cache. It needs the `torch` extra.
"""

import argparse
import json
import shutil
import string
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import text_peers
from benchmarks.job_comparison import Run, compare, report
from benchmarks.transformer_models import MODELS
from clserve.bench.timing import timed

SENTENCES = {"cpu": 20_000, "gpu": 200_000}
BATCH_SIZES = {"cpu": [16, 32, 64, 128], "gpu": [128, 256, 512, 1024, 2048, 4096]}
MAX_LENGTH = 256
_WORDS, _ENDINGS = 28_000, ("s", "ed", "ing", "ly", "ness")


def made_up_words() -> list[str]:
    """The commonest come first, and are the shortest."""
    random, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    sizes = 2 + random.poisson(0.5 * np.log(np.arange(1, _WORDS + 1)))
    return list(dict.fromkeys("".join(random.choice(letters, size)) for size in sizes))


def write_sentences(file: Path, count: int, words: list[str]) -> None:
    """Their lengths are log-normal, around 16 words. Words follow Zipf's law, and one in ten is two tokens."""
    random = np.random.default_rng(1)
    lengths = random.lognormal(np.log(16), 0.65, count).astype(int) + 1
    weights = 1 / np.arange(1, len(words) + 1)
    stems = random.choice(np.array(words, object), lengths.sum(), p=weights / weights.sum())
    endings = random.choice(np.array([*_ENDINGS, *[""] * 9 * len(_ENDINGS)], object), len(stems))
    sentences = [f"{' '.join(each).capitalize()}." for each in np.split(stems + endings, np.cumsum(lengths)[:-1])]
    pyarrow.csv.write_csv(pa.table({"text": sentences}), file)


def write_model(folder: Path, words: list[str]) -> None:
    """As sentence-transformers lays a model out."""
    import torch
    import transformers
    from tokenizers.implementations import BertWordPieceTokenizer

    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    endings = (f"##{each}" for each in (*_ENDINGS, *string.ascii_lowercase))
    tokens = dict.fromkeys([*special.values(), ".", *string.ascii_lowercase, *endings, *words])
    torch.manual_seed(0)
    transformers.BertModel(config := transformers.BertConfig(**MODELS["MiniLM"][1])).save_pretrained(folder)
    BertWordPieceTokenizer({token: number for number, token in enumerate(tokens)}).save(str(folder / "tokenizer.json"))
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "model_max_length": MAX_LENGTH, **special},
        "sentence_bert_config.json": {"max_seq_length": MAX_LENGTH},
        "1_Pooling/config.json": {"word_embedding_dimension": config.hidden_size, "pooling_mode_mean_tokens": True},
        "modules.json": [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{name}"}
            for number, (name, path) in enumerate(steps.items())
        ],
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def call(command: list[str]) -> dict[str, Any]:
    ended = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(ended.stdout + ended.stderr)
    return json.loads(ended.stdout[ended.stdout.rindex("{") :])


def run(command: list[str], output: Path, count: int) -> Run:
    shutil.rmtree(output, ignore_errors=True)
    seconds, said = timed(partial(call, command))
    table = pq.read_table(output).sort_by("id")
    if not np.array_equal(table["id"], np.arange(count)):
        raise SystemExit(f"{command}: a sentence is missing, or came twice.")
    return Run(seconds, said["inputs_per_second"], np.stack(table["embedding"].to_numpy()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--sentences", type=int, help="20,000 on the CPU, and 200,000 on a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", nargs="+", help="to try for the peer")
    options = parser.parse_args()
    device, count = options.device, options.sentences or SENTENCES[options.device]

    with tempfile.TemporaryDirectory() as scratch:
        model, table, output = paths = [Path(scratch, name) for name in ("model", "in.csv", "out")]
        write_model(model, words := made_up_words())
        write_sentences(table, count, words)
        shared = [*map(str, paths), f"--device={device}"]
        precision = "fp16" if device == "gpu" else "fp32"
        job = ["-m", "clserve", "run", *shared, f"--precision={precision}", "--workers=1", "--address=local", "--json"]
        peer = ["-m", text_peers.__name__, *shared, "--batch-size"]

        call([*job, f"--limit={count if device == 'gpu' else 100}"])  # fills the caches
        sizes = options.batch_sizes or list(map(str, BATCH_SIZES[device]))
        batch_size = str(call([*peer, *sizes])["batch_size"]) if len(sizes) > 1 else sizes[0]
        commands = {"clserve run": job, text_peers.NAME: [*peer, batch_size]}
        sides = {name: partial(run, command, output, count) for name, command in commands.items()}
        runs = compare(sides, options.rounds, limit=1e-2 if device == "gpu" else 1e-4)
    report(f"{count:,} sentences in {precision}, the peer in batches of {batch_size}", runs)


if __name__ == "__main__":
    main()
