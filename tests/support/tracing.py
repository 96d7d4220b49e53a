"""Follows every address that the private Ray binds or contacts."""

import ipaddress
import re
import shutil

from tests.support.confined import run_confined
from tests.support.needs import require

_ENDPOINT = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def assert_stays_local(tmp_path, under=()):
    require(shutil.which("strace"), "needs strace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg,execve"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "-s", "200", "-e", calls, "-o", trace]
    assert run_confined("tests.cluster.scenarios.private_ray", home, under=[*under, *strace]) == ""

    log = trace.read_text()
    assert "gcs_server" in log, "the trace must have followed Ray's own processes"
    endpoints = set(_ENDPOINT.findall(log))
    assert endpoints
    assert [(host, port) for port, host in endpoints if not is_loopback(host) or port == "53"] == []
    assert not re.search(r"execve\(.*dashboard/(dashboard|agent)\.py", log)
    assert not (home / ".ray").exists()
