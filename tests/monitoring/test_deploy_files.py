"""What can be checked without Grafana and Docker: that each file is valid, and agrees with the others."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from clserve.workers.metrics.collector import Metrics
from tests.monitoring.deployment import DASHBOARD, DASHBOARD_FILE, DEPLOY, PANELS, flags, promtool, read_yaml

SERVICES = read_yaml("compose.yaml")["services"]
PROMETHEUS = read_yaml("prometheus.yml")


def mounted(service, path):
    """The file in deploy/ that a container sees at `path`."""
    for source, target, *_ in (volume.split(":") for volume in SERVICES[service]["volumes"]):
        if Path(path).is_relative_to(target):
            return DEPLOY / source / Path(path).relative_to(target)
    raise AssertionError(f"{service} has nothing mounted at {path}")


@pytest.mark.full
def test_promtool_accepts_the_configuration_and_the_rules():
    assert "rules found" in promtool("check", "config", DEPLOY / "prometheus.yml")


@pytest.mark.full
def test_the_alerts_pass_their_unit_tests():
    assert "SUCCESS" in promtool("test", "rules", DEPLOY / "alerts.test.yml")


def test_each_alert_is_documented_and_tested_firing_and_quiet():
    alerts = {rule["alert"] for rule in read_yaml("alerts.yml")["groups"][0]["rules"] if "alert" in rule}
    cases = [case for test in read_yaml("alerts.test.yml")["tests"] for case in test["alert_rule_test"]]
    assert {(case["alertname"], "exp_alerts" in case) for case in cases} == set(itertools.product(alerts, (0, 1)))
    assert set(re.findall(r"Clserve\w+", (DEPLOY.parent / "docs" / "monitoring.md").read_text())) == alerts


def test_the_alerts_use_real_metrics_and_the_dashboard_shows_them_all():
    def named_in(file):
        return {re.sub(r"_(total|bucket|sum|count)$", "", n) for n in re.findall(r"\bclserve_\w+", file.read_text())}

    served = {family.name for family in Metrics().collect()}
    assert named_in(DEPLOY / "alerts.yml") <= served | {"clserve_silent"}  # which it records itself
    assert named_in(DASHBOARD_FILE) >= served


def test_the_dashboard_is_what_its_generator_writes(tmp_path):
    generator = DEPLOY / "grafana" / "generate_dashboard.py"
    subprocess.run([sys.executable, generator, tmp_path / "fresh.json"], check=True)
    assert json.loads((tmp_path / "fresh.json").read_text()) == DASHBOARD, f"run {generator}"


def test_the_panels_are_explained_and_tile_the_page():
    assert all(panel["description"] and panel["targets"] for panel in PANELS.values())
    places = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    squares = [(p["y"] + down, p["x"] + across) for p in places for down in range(p["h"]) for across in range(p["w"])]
    assert sorted(squares) == list(itertools.product(range(max(squares)[0] + 1), range(24)))


def test_the_services_share_the_hosts_network_and_listen_on_loopback_only():
    assert {service["network_mode"] for service in SERVICES.values()} == {"host"}
    assert SERVICES["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    assert all(flags(name)["--web.listen-address"].startswith("127.0.0.1:") for name in ("prometheus", "pushgateway"))


def test_prometheus_finds_its_files_and_its_targets():
    configuration = Path(flags("prometheus")["--config.file"])
    assert mounted("prometheus", configuration) == DEPLOY / "prometheus.yml"
    assert [mounted("prometheus", configuration.parent / name) for name in PROMETHEUS["rule_files"]] == [
        DEPLOY / "alerts.yml"
    ]
    targets = [job["static_configs"][0]["targets"] for job in PROMETHEUS["scrape_configs"]]
    assert targets == [["127.0.0.1:9400"], [flags("pushgateway")["--web.listen-address"]]]


def test_grafana_finds_prometheus_and_the_dashboard():
    def provisioned(kind):
        (file,) = mounted("grafana", f"/etc/grafana/provisioning/{kind}").glob("*.yml")
        return read_yaml(file)

    (source,) = provisioned("datasources")["datasources"]
    assert source["url"] == f"http://{flags('prometheus')['--web.listen-address']}"
    assert source["jsonData"]["timeInterval"] == PROMETHEUS["global"]["scrape_interval"]
    (provider,) = provisioned("dashboards")["providers"]
    assert mounted("grafana", provider["options"]["path"]) == DASHBOARD_FILE.parent
    home = SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert mounted("grafana", home) == DASHBOARD_FILE
