"""Sends photos through pad, fused conv-BN, pool and deconv on a pool, and draws what each layer did."""

import argparse
import itertools
import sys
import time
from pathlib import Path

import numpy as np
from demo_parts.photos import HEIGHT, WIDTH, Photo, read_folder, sample_photos
from demo_parts.sheet import Column, draw_sheet

import clserve
from clserve import Pool, ops

BATCH_SIZE = 8
MAX_PHOTOS = 256
SHEET_ROWS = 6
ERROR_LIMIT = 1e-5  # the documented tolerance for fp32
SHRINK = 4


def edge_filters() -> np.ndarray:
    """Brightness gradients in three directions (OIHW). Drawn as red, green and blue, hue shows the direction."""
    y, x = np.mgrid[-2:3, -2:3]
    angles = np.radians([90, 210, 330])[:, None, None]
    gradients = (x * np.cos(angles) + y * np.sin(angles)) * np.exp(-(x**2 + y**2) / 2)
    gradients /= gradients.clip(0).sum(axis=(1, 2), keepdims=True)
    brightness = np.array([0.299, 0.587, 0.114])
    return gradients[:, None] * brightness[:, None, None]


def bilinear_filters(factor: int) -> np.ndarray:
    """The weights with which a deconvolution interpolates each of three channels."""
    tent = 1 - np.abs(np.arange(2 * factor) + 0.5 - factor) / factor
    return np.tile(np.outer(tent, tent), (3, 1, 1, 1))


TO_FLOAT = ops.Normalize(mean=0, std=1)  # on the device, so that photos travel as uint8
LAYERS = {
    "mirrors the border": ops.Pad(pads=26, mode="reflect"),
    # Batch norm stretches the edges' contrast, and pushes faint texture below zero for ReLU to remove.
    "finds edges; hue is direction": ops.ConvBN(
        weight=edge_filters(), mean=np.zeros(3), var=np.full(3, 0.1**2), gamma=0.45, beta=-0.06, activation="relu"
    ),
    f"keeps the strongest of each {SHRINK} x {SHRINK}": ops.MaxPool(kernel_size=SHRINK),
    "enlarges it again, smoothly": ops.Deconv(weight=bilinear_filters(SHRINK), stride=SHRINK, padding="same", groups=3),
}
NETWORK = ops.Sequential(TO_FLOAT, *LAYERS.values(), name="demo")


def trace_layers(pool: Pool, batch: np.ndarray) -> list[Column]:
    """Runs the layers one at a time, to show what stays on the device when they run together."""
    [images] = pool.map(TO_FLOAT, [batch], layout="NHWC")
    columns = [Column("Photo", "resized and cropped", images)]
    for caption, layer in LAYERS.items():
        [images] = pool.map(layer, [images], layout="NHWC")
        columns.append(Column(layer.label, caption, images, zoom=SHRINK if isinstance(layer, ops.MaxPool) else 1))
    return columns


def measure_error(pool: Pool, batch: np.ndarray) -> float:
    [result] = pool.map(NETWORK, [batch], layout="NHWC")
    expected = NETWORK.reference(batch, layout="NHWC")
    return float(np.linalg.norm(result - expected) / (np.linalg.norm(expected) or 1))  # blank photos give zeros


def measure_throughput(pool: Pool, batches: list[np.ndarray]) -> float:
    """Photos a second, with the pool kept full."""
    start = time.perf_counter()
    count = sum(len(result) for result in pool.imap(NETWORK, batches, layout="NHWC", progress=True))
    return count / (time.perf_counter() - start)


def measure_latencies(pool: Pool, batches: list[np.ndarray]) -> list[float]:
    """Milliseconds from submitting a batch to having its result, with nothing else queued."""
    latencies = []
    for batch in batches:
        start = time.perf_counter()
        pool.submit(NETWORK, batch, layout="NHWC").result()
        latencies.append(1000 * (time.perf_counter() - start))
    return latencies


def make_batches(photos: list[Photo], count: int) -> list[np.ndarray]:
    """`count` full batches, or as many as hold every photo. Photos repeat to fill them."""
    pixels = itertools.cycle(photo.pixels for photo in photos)
    count = max(count, -(-len(photos) // BATCH_SIZE))
    return [np.stack(list(itertools.islice(pixels, BATCH_SIZE))) for _ in range(count)]


def load_photos(folder: Path | None) -> list[Photo]:
    if folder is None:
        photos = sample_photos()
        report("Photos", f"{len(photos)} from scikit-image (for your own: make demo PHOTOS=folder)")
        return photos
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder. Name one that holds photos, or none to use scikit-image's.")
    photos, skipped = read_folder(folder, MAX_PHOTOS)
    if skipped:
        more = f" and {len(skipped) - 5} more" if len(skipped) > 5 else ""
        report("Skipped", f"{', '.join(skipped[:5])}{more} (not readable as photos)")
    if not photos:
        sys.exit(f"{folder} holds no readable photo. JPEG, PNG, WebP, TIFF, BMP and GIF files all work.")
    report("Photos", f"{'the first ' if len(photos) == MAX_PHOTOS else ''}{len(photos)} from {folder}")
    return photos


def report(subject: str, text: str) -> None:
    print(f"{subject:<12}{text}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path, help="a folder of photos (default: scikit-image's)")
    parser.add_argument("--device", default="auto", help="auto, cpu, gpu, part of a name, or an index")
    parser.add_argument("--batches", type=int, default=100, help="how many batches to time")
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="the folder for the contact sheet")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    photos = load_photos(arguments.photos and arguments.photos.expanduser())
    batches = make_batches(photos, arguments.batches)
    arguments.output.mkdir(parents=True, exist_ok=True)

    report("Layers", " > ".join(layer.label for layer in LAYERS.values()))
    print("Starting the pool. The first run also compiles the kernels...", file=sys.stderr)
    with Pool(device=arguments.device) as pool:
        workers = pool.workers
        device = ", ".join(sorted({f"{worker.device.name} ({worker.device.kind.upper()})" for worker in workers}))
        report("Device", f"{device}, {len(workers)} worker{'s' if len(workers) > 1 else ''}")
        columns = trace_layers(pool, batches[0])
        error = measure_error(pool, batches[0])
        pool.map(
            NETWORK, batches[:1] * 4 * len(workers), layout="NHWC"
        )  # warm up, so that no worker compiles while timed
        throughput = measure_throughput(pool, batches)
        median, slow = np.percentile(measure_latencies(pool, batches[:40]), [50, 95])

    report("Throughput", f"{throughput:,.0f} photos/s over {len(batches)} batches of {BATCH_SIZE}, at {WIDTH}x{HEIGHT}")
    report("Latency", f"{median:.1f} ms for one batch (median), {slow:.1f} ms at the 95th percentile")
    report("Error", f"{error:.1e} relative to the float64 reference (the limit is {ERROR_LIMIT:.0e})")

    path = arguments.output / "contact-sheet.png"
    names = [photo.name for photo in photos[:SHEET_ROWS]]
    subtitle = f"Computed by clserve on {device}. Each column is the input of the next."
    draw_sheet("What each layer did", subtitle, names, columns).save(path)
    report("Picture", str(path))
    if not error < ERROR_LIMIT:
        sys.exit("The result is further from the reference than it may be. Please report this, with the lines above.")


if __name__ == "__main__":
    try:
        main()
    except (clserve.Error, OSError) as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
