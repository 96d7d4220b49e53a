"""Transformers in fp16 with the data resident on a GPU, against `torch.compile` replayed as a CUDA graph.

    pip install torch transformers
    python -m benchmarks.transformers_on_gpu [NAME ...] [--profile]

Weights are seeded. Each model is exported and compiled in a process of its own, and then timed alone. PyTorch gets no
padding mask, so that it can use FlashAttention; clserve's text models read theirs. Errors are against PyTorch in fp32.
Swin runs twice, since PyTorch may be faster when it compiles the eager form of its attention.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import clserve
from benchmarks.transformer_models import MODELS, export, pooled, random_batch
from clserve.bench.sides import relative_error
from clserve.bench.timing import run_interleaved
from clserve.runtime.session import engine_of

RUNS, ROUNDS, LIMIT = 6, 5, 5e-3


def own_side(module: Any, batch: dict[str, np.ndarray]) -> tuple[Any, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model = clserve.load(export(module, batch, Path(folder, "model.onnx")))
    engine = engine_of(clserve.Session("gpu", "fp16"))
    return engine, engine.prepare(model, batch)


def peer_side(name: str, module: Any, x: Any, device_lock: Any) -> tuple[Any, Any]:
    """The CUDA graph, and the tensor that it writes."""
    import torch

    module, torch.backends.cudnn.benchmark = module.half(), True
    if x.ndim == 4:
        module, x = module.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    # When compiled, transformers passes a mask of ones, with which PyTorch would not use its fused attention.
    attend = torch.nn.functional.scaled_dot_product_attention
    if "Swin" not in name:
        torch.nn.functional.scaled_dot_product_attention = lambda *qkv, attn_mask=None, **rest: attend(*qkv, **rest)
    torch.backends.cuda.enable_cudnn_sdp("Swin" not in name)  # which is slow for small windows
    with device_lock:  # cuDNN times its algorithms on their first use
        module(x)
        torch.cuda.synchronize()
    compiled, graph = torch.compile(module, dynamic=False), torch.cuda.CUDAGraph()
    with torch.no_grad():
        compiled(x), compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
    graph.held = x, compiled
    return graph, y


def replay_seconds(graph: Any) -> float:
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for number in range(RUNS + 2):
        if number == 2:
            start.record()
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / RUNS


def peer_kernels(graph: Any) -> Counter:
    """The microseconds of each."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    return Counter({event.key: event.device_time_total for event in profile.key_averages()})


def measure(name: str, all_ready: Any, device_lock: Any, shows_profile: bool) -> None:
    import torch

    torch.set_num_threads(2)
    try:
        module, batch = pooled(name), random_batch(MODELS[name][2], np.float16)
        engine, call = own_side(module, batch)
        x = torch.from_numpy(batch["x"]).cuda()
        torch.backends.cudnn.allow_tf32 = False
        expected = module.cuda()(x[-2:].float() if x.ndim == 4 else x[-2:]).cpu().numpy()
        graph, y = peer_side(name, module, x, device_lock)
    finally:
        all_ready.wait()
    with device_lock:
        sides = {
            "own": lambda: statistics.mean(engine.time_resident(call, RUNS + 2)[2:]),
            "peer": lambda: replay_seconds(graph),
        }
        own, peer = map(statistics.median, run_interleaved(sides, ROUNDS, warm_up=1).values())
        errors = [relative_error(result[-2:], expected) for result in (engine.execute(call).result, y.cpu().numpy())]
        verdict = "" if errors[0] < LIMIT else " WRONG"
        print(
            f"{name:14} {own * 1e3:8.2f} {peer * 1e3:8.2f} {peer / own:6.2f}x",
            f"{errors[0]:8.1e} {errors[1]:8.1e}{verdict}",
        )
        seconds, counts = Counter(), Counter()
        for launch in engine.profile(call) if shows_profile else ():
            key = f"{launch.family}, {launch.flops / 1e9:.0f} GFLOP, {launch.bytes / 1e6:.0f} MB"
            seconds[key], counts[key] = seconds[key] + launch.seconds, counts[key] + 1
        for key, total in seconds.most_common(8):
            print(f"    {counts[key]:3} x {total / counts[key] * 1e6:5.0f} us  {key}")
        kernels = peer_kernels(graph)
        if not any(word in key for key in (*kernels, name) for word in ("flash", "fmha", "sdpa", "eager", "ConvNeXt")):
            print("    PyTorch did not use its fused attention.")
        for key, total in kernels.most_common(5) if shows_profile else ():
            print(f"    PyTorch: {total:5.0f} us  {key[:90]}")
        print(end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the models whose names hold one of these")
    parser.add_argument("--profile", action="store_true", help="print each model's slowest kinds of launch")
    arguments = parser.parse_args()
    names = [name for name in MODELS if any(part in name for part in arguments.names or [""])]
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(names)), context.Lock(), arguments.profile
    print(f"{'Model':14} {'ms':>8} {'Peer, ms':>8} {'Speed':>7} {'Error':>8} {'Peer':>8}", flush=True)
    processes = [context.Process(target=measure, args=(name, *shared)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
