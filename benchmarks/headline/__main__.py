import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import headline


def main() -> None:
    parser = argparse.ArgumentParser(description=headline.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("gpu", "cpu", "chart"))
    parser.add_argument("--rounds", type=int, default=7, help="turns of each side")
    parser.add_argument("--detector", type=Path, help="PP-OCRv4's text detector, in place of downloading it")
    options = parser.parse_args()
    if options.what == "chart":
        from benchmarks.headline import chart

        return chart.draw()
    with tempfile.TemporaryDirectory() as scratch:
        # Empty caches: nothing that was tuned is used, and a first result is a first.
        for variable in ("CLSERVE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ[variable] = str(Path(scratch, variable.lower()))
        from benchmarks.headline import cpu, gpu

        if options.what == "gpu":
            return gpu.measure(Path(scratch), options.rounds)
        return cpu.measure(Path(scratch), options.rounds, options.detector)


if __name__ == "__main__":
    main()
