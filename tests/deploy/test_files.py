"""What can be checked without a cloud, Docker or Kubernetes: that each file is valid, and agrees with the others."""

import os
import re
import shlex
import subprocess
import tomllib

import pytest
import typer.main
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config, validate_config

from clserve import JobSpec
from clserve.cli.main import app
from tests.monitoring.deployment import DEPLOY, read_yaml

ROOT = DEPLOY.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CLUSTERS = ["cluster/ssh.yaml", "cluster/aws.yaml"]
RAY_JOB = read_yaml("rayjob.yaml")["spec"]
NO_REPORT_URL = "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/"


def stages():
    """The Dockerfile's stages, each as its lines with those that it inherits."""
    found = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        if start := re.fullmatch(r"FROM (\S+) AS (\w+)", line):
            lines = found[start[2]] = list(found.get(start[1], [line]))
        elif line and not line.startswith("#"):
            lines.append(" ".join(line.split()))
    return found


def arguments(stage, instruction):
    return [line.partition(" ")[2] for line in stages()[stage] if line.startswith(f"{instruction} ")]


def parsed(words):
    """The values that `clserve run` takes from a command line. It raises on an unknown flag."""
    return typer.main.get_command(app).commands["run"].make_context("run", words).params


@pytest.mark.parametrize("name", CLUSTERS)
def test_a_cluster_file_passes_rays_schema_and_its_commands_parse(name):
    cluster = prepare_config(read_yaml(name))
    validate_config(cluster)
    commands = [command for key, value in cluster.items() if key.endswith("_commands") for command in value]
    assert subprocess.run(["bash", "-n"], input="\n".join(commands), text=True).returncode == 0
    scripts = ROOT / cluster["file_mounts"]["~/.clserve-node/scripts"]
    named = re.findall(r"~/\.clserve-node/scripts/(\S+)", " ".join(commands))
    assert named
    assert all((scripts / script).is_file() for script in named)


@pytest.mark.parametrize("name", CLUSTERS)
def test_a_cluster_needs_a_token_and_sends_no_usage_statistics(name):
    cluster = read_yaml(name)
    assert cluster["auth_mode"] == "token"
    (start,) = (command for command in cluster["head_start_ray_commands"] if "ray start" in command)
    assert {NO_REPORT_URL, "--disable-usage-stats", "--dashboard-host=127.0.0.1"} <= set(start.split())


def test_aws_installs_as_the_cluster_that_the_tests_run():
    tested, aws = map(read_yaml, CLUSTERS)
    assert aws["file_mounts"] == tested["file_mounts"]
    assert aws["cluster_synced_files"] == tested["cluster_synced_files"]
    for key in ("head_setup_commands", "worker_setup_commands"):
        assert set(tested[key]) <= set(aws[key])


def test_only_the_workers_on_aws_are_spot_and_they_can_serve_its_example():
    aws = read_yaml("cluster/aws.yaml")
    head, gpu = (aws["available_node_types"][kind] for kind in ("head", "gpu"))
    assert "InstanceMarketOptions" not in head["node_config"]
    assert gpu["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert gpu["node_config"]["ImageId"] == head["node_config"]["ImageId"]
    assert "IamInstanceProfile" in gpu["node_config"]
    example = parsed(re.search(r"# +(s3://.*)", (DEPLOY / "cluster" / "aws.yaml").read_text())[1].split())
    assert int(example["workers"]) <= min(aws["max_workers"], gpu["max_workers"]) * gpu["resources"]["GPU"]


def test_a_node_without_a_wheel_says_how_to_build_one(tmp_path):
    (tmp_path / ".clserve-node" / "wheels").mkdir(parents=True)
    command = ["bash", DEPLOY / "cluster" / "install.sh", "head"]
    done = subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip wheel --no-deps --wheel-dir dist ." in done.stderr


@pytest.mark.parametrize("pinned", [True, False])
def test_the_head_installs_the_ray_of_the_machine_that_launches_it(pinned, tmp_path):
    node = tmp_path / ".clserve-node"
    files = {"wheels/clserve-0.whl": "", "env/bin/pip": "", "env/bin/python": '#!/bin/sh\necho "$@" >>pip.log\n'}
    for name, text in (files | ({"wheels/ray.txt": "ray==2.61.0\n"} if pinned else {})).items():
        (node / name).parent.mkdir(parents=True, exist_ok=True)
        (node / name).write_text(text)
        (node / name).chmod(0o755)
    command = ["bash", DEPLOY / "cluster" / "install.sh", "head"]
    done = subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True, check=True)
    assert ("--constraint wheels/ray.txt wheels/clserve-0.whl[default]" in (node / "pip.log").read_text()) == pinned
    assert ("dist/ray.txt is missing" in done.stderr) != pinned


def test_the_example_job_is_valid_and_prometheus_knows_its_port():
    job = JobSpec.from_file(DEPLOY / "job" / "job.yaml")
    scraped = read_yaml("prometheus.yml")["scrape_configs"][0]["static_configs"][0]["targets"]
    assert f"{job.metrics_host}:{job.metrics_port}" in scraped


def test_the_images_get_all_that_the_wheel_is_built_from_and_no_more():
    copied = {source for line in arguments("wheel", "COPY") for source in line.split()[:-1]}
    assert copied == {"clserve", "pyproject.toml", PROJECT["readme"], *PROJECT["license-files"]}
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied


@pytest.mark.parametrize("image", ["cpu", "nvidia"])
def test_an_image_has_the_wheel_a_linker_and_no_usage_statistics(image):
    script = "\n".join(arguments(image, "RUN"))
    assert subprocess.run(["sh", "-n"], input=script, text=True).returncode == 0
    assert {"binutils", "wget"} <= set(re.search(r"apt-get install ([^&\n]*)", script)[1].split())
    (installed,) = re.findall(r"pip install --no-cache-dir (.*)", script)
    assert shlex.split(installed) == ["/wheels/clserve-*.whl", "ray[default]==${RAY_VERSION}"]
    assert "/home/clserve/ray_bootstrap_config.yaml" in script
    assert {"RAY_AUTH_MODE=token", "RAY_USAGE_STATS_ENABLED=0", NO_REPORT_URL} <= set(
        " ".join(arguments(image, "ENV")).split()
    )
    assert arguments(image, "USER") == [re.search(r"--uid (\d+)", script)[1]]


def test_only_the_nvidia_image_registers_its_driver_and_the_cpu_is_the_default():
    registration = "echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd"
    assert [name for name, lines in stages().items() if registration in " ".join(lines)] == ["nvidia"]
    assert "NVIDIA_DRIVER_CAPABILITIES=compute,utility" in arguments("nvidia", "ENV")
    assert list(stages())[-1] == "cpu"


def test_the_ray_job_has_a_token_and_the_images_ray():
    cluster = RAY_JOB["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert arguments("cpu", "ARG") == [f"RAY_VERSION={cluster['rayVersion']}"]
    (ray,) = (need for need in map(Requirement, PROJECT["dependencies"]) if need.name == "ray")
    assert cluster["rayVersion"] in ray.specifier


def test_the_ray_jobs_pods_fit_its_command():
    program, command, *words = shlex.split(RAY_JOB["entrypoint"])
    assert (program, command) == ("clserve", "run")
    job = parsed(words)
    cluster = RAY_JOB["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    assert all(isinstance(value, str) for group in groups for value in group["rayStartParams"].values())
    head, worker = (group["template"]["spec"]["containers"][0] for group in groups)
    assert (head["image"], worker["image"]) == ("REGISTRY/clserve:cpu", "REGISTRY/clserve:nvidia")
    assert job["device"] == "gpu"
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == worker["resources"]["requests"]["nvidia.com/gpu"]
    assert job["metrics_host"] == "0.0.0.0"
    assert job["metrics_port"] in [port["containerPort"] for port in head["ports"]]


def test_the_guide_names_every_file():
    files = [*DEPLOY.glob("cluster/*.*"), *DEPLOY.glob("job/job.*"), DEPLOY / "Dockerfile", DEPLOY / "rayjob.yaml"]
    guide = (ROOT / "docs" / "deploy.md").read_text()
    assert [file for file in files if f"`{file.relative_to(DEPLOY)}`" not in guide] == []
