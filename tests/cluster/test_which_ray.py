import ipaddress
import re
import shutil

import pytest

from tests.cluster.confined import run_confined
from tests.support.needs import require

pytestmark = pytest.mark.slow

_ENDPOINT = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_private_ray_stays_local_and_silent_and_leaves_nothing(tmp_path):
    require(shutil.which("strace"), "needs strace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg,execve"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "-s", "200", "-e", calls, "-o", trace]
    assert run_confined("private_ray", home, under=strace) == ""

    log = trace.read_text()
    assert "gcs_server" in log, "the trace must have followed Ray's own processes"
    endpoints = set(_ENDPOINT.findall(log))
    assert endpoints
    assert [(host, port) for port, host in endpoints if not is_loopback(host) or port == "53"] == []
    assert not re.search(r"execve\(.*dashboard/(dashboard|agent)\.py", log)
    assert not (home / ".ray").exists()


def test_the_private_ray_ends_with_its_driver(tmp_path):
    run_confined("ending_driver", tmp_path)


def test_a_start_that_is_interrupted_or_stuck_leaves_the_process_usable(tmp_path):
    run_confined("troubled_start", tmp_path)


def test_a_pool_joins_the_cluster_that_ray_start_runs(tmp_path):
    run_confined("started_cluster", tmp_path)
