"""A confined scenario: starts a cluster from deploy/, submits to it as docs/deploy.md says, and saves the results.

HOME stands for the user's laptop. The tests read `seen.json` there, and the head's files in `head/`.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import clserve
from tests.deploy.machines import HEAD, LOCAL_ONLY, USER, WORKER, Network
from tests.deploy.workload import BATCHES, MODEL, PHOTOS
from tests.monitoring.deployment import DEPLOY
from tests.monitoring.servers import Stack
from tests.support.workload import wait_until

DASHBOARD = "http://127.0.0.1:8265"
LAPTOP = Path.home()
CLUSTER = "deploy/cluster/ssh.yaml"


def run(*command):
    with tempfile.TemporaryFile("w+") as output:  # not a pipe, which a shared SSH connection would hold open
        done = subprocess.run(
            [sys.executable, "-m", *map(str, command)],
            cwd=LAPTOP,
            env=os.environ | LOCAL_ONLY,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            timeout=180,
        )
        output.seek(0)
        assert done.returncode == 0, output.read()


def ray(*arguments):
    run("ray.scripts.scripts", *arguments)


def start_machines(network):
    head = LAPTOP / "head"
    network.add(HEAD, head)
    network.add(WORKER, LAPTOP / "worker", worker=True)
    clserve.save(MODEL, head / "model.yaml")
    np.save(head / "batches.npy", BATCHES)
    (head / "photos").mkdir()
    for name, pixels in PHOTOS.items():
        Image.fromarray(pixels).save(head / "photos" / name)


def fill_in(file, values):
    text = (LAPTOP / file).read_text()
    for blank, value in values.items():
        assert text.count(blank) == 1, blank
        text = text.replace(blank, str(value))
    (LAPTOP / file).write_text(text)


def get(path, headers):
    request = urllib.request.Request(f"{DASHBOARD}/{path}", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
        return answer.read()


def job_states(headers):
    """The submitted jobs' states, or the HTTP status of the refusal."""
    try:
        return [job["status"] for job in json.loads(get("api/jobs/", headers)) if job["type"] == "SUBMISSION"]
    except urllib.error.HTTPError as error:
        return error.code


def start_cluster(network):
    shutil.copytree(DEPLOY, LAPTOP / "deploy")
    fill_in(CLUSTER, {" HEAD_IP": f" {HEAD}", "WORKER_IP": WORKER, "SSH_USER": USER, "SSH_KEY_FILE": network.key})
    run("pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", "dist", DEPLOY.parent)
    ray("submit", "--start", CLUSTER, Path(__file__).with_name("bare_pool.py"))


def submit_script(stack):
    paths = ["~/model.yaml", "~/photos", "~/by-submit"]
    flags = ["--resize", 256, "--crop", 224, "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]
    ray("submit", CLUSTER, "deploy/job/job.py", "--", *paths, *flags, "--pushgateway", f"http://{stack.gateway}")


def submit_spec(network, stack):
    clserve.save(MODEL, LAPTOP / "deploy" / "job" / "model.yaml")
    paths = {"/data/photos": network.home / "photos", "/data/results": network.home / "by-job-submit"}
    fill_in("deploy/job/job.yaml", paths | {"model.onnx": "model.yaml", "9400": stack.pool_port})
    entrypoint = ["clserve", "run", "--config", "job.yaml"]
    ray("job", "submit", "--address", DASHBOARD, "--working-dir", "deploy/job", "--", *entrypoint)


def main():
    network = Network()
    with contextlib.ExitStack() as cleanup:
        stack = Stack(LAPTOP, cleanup)
        start_machines(network)
        start_cluster(network)
        with ThreadPoolExecutor() as threads:  # side by side, since each spends seconds waiting
            for job in [threads.submit(submit_script, stack), threads.submit(submit_spec, network, stack)]:
                job.result()
        ended, pushed = time.time(), f'clserve_items_total{{status="ok",instance!="{stack.pool}"}}'
        wait_until(lambda: any(scraped > ended for _, scraped in stack.now(f"timestamp({pushed})")))
        token = (LAPTOP / ".ray" / "auth_token").read_text().strip()
        seen = {
            "without a token": job_states({}),
            "with a wrong token": job_states({"Authorization": "Bearer wrong"}),
            "with the token": job_states({"Authorization": f"Bearer {token}"}),
            "statistics": json.loads(get("usage_stats_enabled", {"Authorization": f"Bearer {token}"}))["data"],
            "scraped": [labels for labels, _ in stack.history(f'clserve_workers{{instance="{stack.pool}"}}')],
            "pushed items": stack.total(pushed),
        }
    (LAPTOP / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
