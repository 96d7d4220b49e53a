"""The peak memory of a whole job that segments one large image with a U-Net, in tiles, on the CPU. Linux only.

Every process under `clserve run` is counted: the driver, Ray's own, the read and write tasks, and the worker. The
total is their private memory, plus each shared-memory file that they hold (Ray's object store), plus the resident part
of each library. The last two count once, and in full even if other programs share them. The page cache is left out.
Memory is sampled every 20 ms. The mask is checked against PyTorch, in a window around the corner of four tiles.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from skimage import data

from benchmarks.headline.networks import export, network

LIMIT = 2e9
CONTEXT = 112  # more than the U-Net sees, and a multiple of its stride
MAPPED_FILE = re.compile(r"^\S+ \S+ (\S+) \S+ [1-9]\d* +(/(?!dev/shm|memfd).*)\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE)


class MemoryWatch:
    def __init__(self, pid: int) -> None:
        self._root, self._next_scan = psutil.Process(pid), 0.0
        self._libraries = Counter[tuple[str, str]]()  # the most that any process has had of each mapping
        self.peak, self.largest_process = Counter[str](), 0

    def sample(self) -> None:
        now, shared, scans = Counter[str](), dict[int, int](), time.monotonic() > self._next_scan
        for process in [self._root, *self._root.children(recursive=True)]:
            with contextlib.suppress(OSError, KeyError, psutil.Error):  # it has just ended
                folder = Path(f"/proc/{process.pid}")
                status = dict(re.findall(r"(\w+):\s+(\d+) kB", (folder / "status").read_text()))
                now[self._role(process)] += (int(status["RssAnon"]) + int(status["VmSwap"])) * 1024
                self.largest_process = max(self.largest_process, int(status["VmHWM"]) * 1024)
                for file in (folder / "fd").iterdir():
                    with contextlib.suppress(OSError):
                        if str(file.readlink()).startswith(("/dev/shm", "/memfd")):
                            shared[file.stat().st_ino] = file.stat().st_blocks * 512
                if scans:  # which is slow
                    found = MAPPED_FILE.findall((folder / "smaps").read_text())
                    self._libraries |= {(path, offset): int(size) * 1024 for offset, path, size in found}
        if scans:
            self._next_scan = time.monotonic() + 2
        now.update({"shared memory": sum(shared.values()), "libraries": self._libraries.total()})
        self.peak = max(self.peak, now, key=Counter.total)

    def _role(self, process: psutil.Process) -> str:
        title = " ".join(process.cmdline())
        if process == self._root:
            return "driver"
        return "worker" if "EngineActor" in title else "tasks" if title.startswith("ray::") else "Ray"


def measure(command: list[str], folder: Path) -> MemoryWatch:
    with subprocess.Popen([sys.executable, "-m", "clserve", *command], cwd=folder) as job:
        watch = MemoryWatch(job.pid)
        while job.poll() is None:
            watch.sample()
            time.sleep(0.02)
    if job.returncode:
        raise SystemExit(f"the job ended with status {job.returncode}")
    return watch


def agreement(module: torch.nn.Module, image: np.ndarray, mask: np.ndarray, seam: int) -> float:
    """The share of pixels that have PyTorch's class, within 128 of the seams."""
    start = max(seam - 128 - CONTEXT, 0) // 16 * 16
    window, inner = slice(start, start + 256 + 2 * CONTEXT), slice(CONTEXT, -CONTEXT)
    with torch.no_grad():
        classes = module(torch.tensor(image[window, window]).permute(2, 0, 1)[None] / 255)[0].argmax(0).numpy()
    return float((classes == mask[window, window])[inner, inner].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, default=32, help="of the first of the U-Net's five levels")
    parser.add_argument("--tile", type=int, default=1024)
    parser.add_argument("--overlap", type=int, default=64)
    parser.add_argument("--size", type=int, nargs=2, default=(8000, 6000), metavar=("WIDTH", "HEIGHT"))
    options = parser.parse_args()
    module, photo = network("U-Net", options.channels), data.astronaut()
    with torch.no_grad():  # so that both classes are common
        scores = module(torch.tensor(photo).permute(2, 0, 1)[None] / 255)[0]
        module.classes.bias -= scores.mean((1, 2))
    image = np.pad(photo, [(0, side - len(photo)) for side in options.size[::-1]] + [(0, 0)], "reflect")
    with tempfile.TemporaryDirectory() as scratch:
        (scans := Path(scratch, "scans")).mkdir()
        export(module, scans.parent / "unet.onnx")
        Image.fromarray(image).save(scans / "scan.png", compress_level=1)
        line = f"run unet.onnx scans/ masks/ --tile {options.tile} --overlap {options.overlap} --argmax --images png"
        watch = measure([*line.split(), "--device", "cpu", "--address", "local"], scans.parent)
        mask = np.asarray(Image.open(scans.parent / "masks/_images/scan.png.png"))
    same = agreement(module, image, mask, options.tile - options.overlap)
    print(f"{same:.3%} of the pixels around a seam have PyTorch's class")
    for name, nbytes in [*watch.peak.most_common(), ("total at the peak", watch.peak.total())]:
        print(f"{name:>18} {nbytes / 1e6:6,.0f} MB")
    print(f"The largest process peaked at {watch.largest_process / 1e6:,.0f} MB, with its shared pages.")
    if mask.shape != image.shape[:2] or same < 0.999 or watch.peak.total() > LIMIT:
        raise SystemExit("the mask is wrong, or the job took more than 2 GB")


if __name__ == "__main__":
    main()
