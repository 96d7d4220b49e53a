"""A cluster of several nodes on this machine, as `ray.cluster_utils` makes one, but with no dashboard or agent.

For confined scenarios only, whose end takes the nodes with it. Import this before Ray.
"""

import os
import secrets
import signal

os.environ.update(
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(16),
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_health_check_period_ms="500",
    RAY_health_check_initial_delay_ms="0",
    RAY_enable_metrics_collection="0",
    RAY_prestart_worker_first_driver="0",
    RAY_worker_niceness="0",
)

from ray._private.node import Node
from ray._private.parameter import RayParams

from clserve.cluster.ray_internals import trim_raylet_command

trim_raylet_command()


class _BareNode(Node):
    def start_api_server(self, *args, **kwargs):
        """Starts no dashboard."""


def start_node(head=None, **settings):
    """A head, or with `head` a further node of its cluster."""
    defaults = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200 << 20, "no_monitor": True}
    parameters = RayParams(
        gcs_address=head and head.gcs_address,
        node_ip_address="127.0.0.1",
        include_dashboard=False,
        include_log_monitor=False,
        **defaults | settings,
    )
    return _BareNode(parameters, head=head is None, shutdown_at_exit=False, spawn_reaper=False)


def kill_node(node):
    os.kill(node.all_processes["raylet"][0].process.pid, signal.SIGKILL)
