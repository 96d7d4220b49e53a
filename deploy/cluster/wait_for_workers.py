"""Waits on the head until the cluster file's workers have joined.

`ray submit --start` would otherwise begin at once, and a pool uses only the nodes that it finds.
"""

import time
from pathlib import Path

import ray
import yaml

TIMEOUT_SECONDS = 600

cluster = yaml.safe_load((Path.home() / "ray_bootstrap_config.yaml").read_text())
wanted = sum(kind["min_workers"] for kind in cluster["available_node_types"].values())
deadline = time.monotonic() + TIMEOUT_SECONDS

ray.init("auto", logging_level="ERROR", log_to_driver=False)
print(f"Waiting for {wanted} worker node(s). Their set-up is logged in /tmp/ray/session_latest/logs/monitor.*")
while (joined := sum(node["Alive"] for node in ray.nodes()) - 1) < wanted and time.monotonic() < deadline:
    time.sleep(0.5)
# One machine that is down should not keep the others from working.
print(f"{joined} of {wanted} worker node(s) joined.")
