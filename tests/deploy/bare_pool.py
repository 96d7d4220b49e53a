"""A user's script, which names no cluster. The tests submit it, and read the files that it leaves."""

import json
from pathlib import Path

import numpy as np
import ray

import clserve

home = Path.home()
with clserve.Pool() as pool:
    results = pool.map(clserve.load(home / "model.yaml"), np.load(home / "batches.npy"))
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    seen = {
        "ray": ray.get_runtime_context().gcs_address,
        "workers": sorted(addresses[worker.node] for worker in pool.workers),
        "clserve": clserve.__file__,
    }
np.save(home / "pool.npy", results)
(home / "pool.json").write_text(json.dumps(seen))
