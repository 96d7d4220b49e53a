"""What text_against_peers.py compares a job with: a script that embeds a CSV's texts, and writes Parquet.

It uses sentence-transformers. Where that is not installed, the same length-sorted loop runs on transformers alone.
"""

import argparse
import importlib.util
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from clserve.bench.timing import run_interleaved, timed

NAME = "sentence-transformers" if importlib.util.find_spec("sentence_transformers") else "transformers"
_SAMPLED_BLOCKS = 4

Encoder = Callable[[list[str], int], np.ndarray]


def load_encoder(folder: str, on_gpu: bool) -> Encoder:
    import torch

    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    if NAME == "sentence-transformers":
        from sentence_transformers import SentenceTransformer

        embedder = SentenceTransformer(folder, device=device).to(dtype)
        return lambda texts, batch_size: embedder.encode(texts, batch_size=batch_size)
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder).to(device, dtype).eval()

    @torch.inference_mode()
    def encode(texts: list[str], batch_size: int) -> np.ndarray:
        order, results = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            some = [texts[index] for index in order[start : start + batch_size]]
            batch = tokenizer(some, padding=True, truncation=True, return_tensors="pt").to(device)
            sums = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
            results.append(torch.nn.functional.normalize(sums.float()))
        return torch.cat(results).cpu().numpy()[np.argsort(order)]

    return encode


def best_batch_size(encode: Encoder, texts: list[str], sizes: list[int]) -> int:
    """Timed on whole blocks of the sorted texts, so that batches have as little padding as in a full run."""
    ordered, block = sorted(texts, key=len), max(sizes)
    starts = ((np.arange(_SAMPLED_BLOCKS) + 0.5) / _SAMPLED_BLOCKS * max(len(texts) - block, 0)).astype(int)
    sample = [text for start in starts for text in ordered[start : start + block]]
    encode(sample[:block], block)
    timings = run_interleaved({str(size): lambda n=size: timed(partial(encode, sample, n))[0] for size in sizes}, 2)
    return int(min(timings, key=lambda size: min(timings[size])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs=3, metavar="MODEL INPUT OUTPUT")
    parser.add_argument("--device", choices=("cpu", "gpu"))
    parser.add_argument("--batch-size", type=int, nargs="+", help="with several, it only prints the fastest")
    options = parser.parse_args()
    model, table, output = options.paths

    encode, texts = load_encoder(model, options.device == "gpu"), pyarrow.csv.read_csv(table)["text"].to_pylist()
    if len(options.batch_size) > 1:
        print(json.dumps({"batch_size": best_batch_size(encode, texts, options.batch_size)}))
        return
    encode(texts[:8], 8)  # starts the device and the threads
    seconds, vectors = timed(partial(encode, texts, options.batch_size[0]))
    column = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), vectors.shape[1])
    Path(output).mkdir()
    results = pa.table({"id": np.arange(len(texts)), "embedding": column})
    pq.write_table(results, Path(output, "part.parquet"), use_dictionary=False)
    print(json.dumps({"inputs_per_second": len(texts) / seconds}))


if __name__ == "__main__":
    main()
