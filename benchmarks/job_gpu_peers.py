"""The peers of job_on_gpu.py, which runs `job_gpu_peers.py PEER FOLDER COUNT` in a folder with the model and inputs.

Both have batch norm folded, channels last, `cudnn.benchmark`, and a loading process for each core. A rate starts at the
second batch, so that it leaves out their start-up as clserve's does.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torchvision
from torch.fx.experimental.optimization import fuse

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks.job_peers import MEAN, STD, load

BATCH_SIZES = {"data-loader": 64, "nvjpeg": 256}


def save(module: torch.nn.Module, file: Path) -> None:
    torch.save(module.state_dict(), file)


def _model(file: Path, dtype: torch.dtype) -> Any:
    """It takes pixels from 0 to 255, as NCHW."""
    module: Any = torchvision.models.resnet50().eval()
    module.load_state_dict(torch.load(file))
    module = fuse(module).to("cuda", dtype, memory_format=torch.channels_last)
    scale, shift = (
        torch.tensor(each, device="cuda").to(dtype)[:, None, None] for each in (1 / (255 * STD), -MEAN / STD)
    )
    return lambda x: module(torch.addcmul(shift, x.to(dtype, memory_format=torch.channels_last), scale))


@torch.inference_mode()
def exact_logits(file: Path, pixels: np.ndarray) -> np.ndarray:
    torch.backends.cudnn.allow_tf32 = False
    model, batches = _model(file, torch.float32), torch.from_numpy(pixels).split(100)
    return torch.cat([model(x.cuda().permute(0, 3, 1, 2)) for x in batches]).cpu().numpy()


def _with_pillow(files: list[Path]) -> Any:
    return torch.from_numpy(np.stack(list(map(load, files))))


def _joined(files: list[Path]) -> Any:
    """One tensor passes between processes faster than many."""
    contents = [torchvision.io.read_file(str(file)) for file in files]
    return torch.cat(contents), list(map(len, contents))


def _with_nvjpeg(batch: Any) -> Any:
    """The images have one size, so one call resizes them all."""
    images = torch.stack(torchvision.io.decode_jpeg(list(batch[0].split(batch[1])), device="cuda"))
    resized = torch.nn.functional.interpolate(images.half(), (256, 341), mode="bilinear", antialias=True)
    return resized[..., 16:240, 58:282]


@torch.inference_mode()
def run(peer: str, files: list[Path]) -> float:
    torch.backends.cudnn.benchmark = True
    model, size, is_pillow = _model(Path("model.pt"), torch.float16), BATCH_SIZES[peer], peer == "data-loader"
    for rows in {size, len(files) % size or size}:
        model(torch.zeros(rows, 3, 224, 224, device="cuda"))
    options = {"num_workers": len(os.sched_getaffinity(0)), "pin_memory": is_pillow}
    loader = torch.utils.data.DataLoader(files, size, collate_fn=_with_pillow if is_pillow else _joined, **options)
    results = []
    for batch in loader:
        results.append(model(batch.cuda(non_blocking=True).permute(0, 3, 1, 2) if is_pillow else _with_nvjpeg(batch)))
        if len(results) == 1:
            torch.cuda.synchronize()
            started = time.perf_counter()
    logits = torch.cat(results).float().cpu().numpy()
    column = pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1])
    Path("out").mkdir()
    pq.write_table(
        pa.table({"id": [file.name for file in files], "logits": column}), "out/all.parquet", use_dictionary=False
    )
    return (len(files) - size) / (time.perf_counter() - started)


if __name__ == "__main__":
    name, folder, count = sys.argv[1:]
    print(json.dumps({"inputs_per_second": run(name, sorted(Path(folder).absolute().iterdir())[: int(count)])}))
