"""The peers of job_against_peers.py, which runs `job_peers.py PEER PROCESSES` in a folder with the model and inputs."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
FILES = Path("in").absolute()


def load(name: str | Path) -> np.ndarray:
    image = Image.open(FILES / name)
    image = image if image.mode == "RGB" else image.convert("RGB")
    width, height = (int(256 * side / min(image.size)) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    return np.array(image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224)))


def decode(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"id": batch["id"], "pixels": np.stack([load(name) for name in batch["id"]])}


class OnnxRuntime:
    def __init__(self, model: str, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the decoders need the cores
        self._session = onnxruntime.InferenceSession(model, options)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        pixels = (batch if "pixels" in batch else decode(batch))["pixels"]
        x = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        x *= (1 / (255 * STD))[:, None, None]
        x -= (MEAN / STD)[:, None, None]
        return {"id": batch["id"], "logits": self._session.run(None, {"images": x})[0]}


def ray_data(names: list[str], cores: int, fused: bool) -> float:
    """Fused: an actor for each core decodes and computes. Staged: tasks decode for one actor with all the cores."""
    import ray

    from clserve import cluster

    connection = cluster.acquire("local", 120)  # the same lean Ray, with no dashboard, as the job starts
    ray.data.DataContext.get_current().enable_progress_bars = False
    started = time.perf_counter()
    dataset = ray.data.from_items([{"id": name} for name in names], override_num_blocks=-(-len(names) // 64))
    dataset = dataset if fused else dataset.map_batches(decode, batch_size=64)
    dataset.map_batches(
        OnnxRuntime,
        fn_constructor_args=(str(Path("resnet18.onnx").absolute()), 1 if fused else cores),
        compute=ray.data.ActorPoolStrategy(size=cores if fused else 1),
        batch_size=4 if fused else 16,
        num_cpus=0,
    ).write_parquet(str(Path("out").absolute()))
    seconds = time.perf_counter() - started
    cluster.release(connection)
    return seconds


if __name__ == "__main__":
    peer, count, listed = sys.argv[1], int(sys.argv[2]), sorted(path.name for path in FILES.iterdir())
    taken = ray_data(listed, count, peer.endswith("fused"))
    print(json.dumps({"inputs_per_second": len(listed) / taken}))
