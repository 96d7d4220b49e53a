"""The one module that touches Ray's private API. Importing it does not import Ray.

A name that only saves time or output is optional, and is skipped when missing. One that keeps the private Ray on
loopback, or results correct, is required: its absence is an error that names the tested versions.
"""

import contextlib
import functools
import inspect
import pkgutil
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from clserve.errors import ClusterError

OLDEST_TESTED, NEWEST_TESTED = "2.54", "2.61"

_CONSTANTS = "ray._private.ray_constants"
_MULTI_NODE = f"{_CONSTANTS}:ENABLE_RAY_CLUSTER"
_NEXT_JOB_ID = "ray._private.state:next_job_id"
_START_PROCESS = "ray._private.services:start_ray_process"
_WORKER = "ray._private.worker:global_worker"
_LOAD_CONFIG = "ray._raylet:Config.initialize"
_TOKEN_LOADER = "ray._raylet:AuthenticationTokenLoader"


def unsupported(problem: str) -> ClusterError:
    import ray

    return ClusterError(
        f"clserve cannot use Ray {ray.__version__}, which {problem}. It is tested with Ray {OLDEST_TESTED} to "
        f"{NEWEST_TESTED}: pip install 'ray=={NEWEST_TESTED}.*'"
    )


def _optional(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


_cached = functools.cache(_optional)  # for what each batch needs


def _required(name: str) -> Any:
    if (found := _optional(name)) is None:
        raise unsupported(f"has no {name.replace(':', '.')}")
    return found


def _replace(name: str, value: object) -> None:
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    setattr(pkgutil.resolve_name(owner), attribute, value)


@contextlib.contextmanager
def _replaced_if_present(values: dict[str, object]) -> Iterator[None]:
    before = {name: value for name in values if (value := _optional(name)) is not None}
    try:
        for name in before:
            _replace(name, values[name])
        yield
    finally:
        for name, value in before.items():
            _replace(name, value)


# In the driver.


def init_patches(*, loopback: bool, private: bool) -> contextlib.AbstractContextManager[None]:
    """The patches to apply during `ray.init`."""
    import ray

    patches: dict[str, object] = {
        # Leave the process's signal handlers to the user.
        "ray._private.utils:set_sigterm_handler": lambda _: None,
        f"{_CONSTANTS}:RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
    }
    if loopback:
        # Otherwise Ray swaps a loopback address for the outward one, which it finds by routing to 8.8.8.8.
        patches[_MULTI_NODE] = False
    if private:
        _required(_MULTI_NODE)
        _required(_NEXT_JOB_ID)
        patches |= {
            # The workers share this interpreter, so `uv run` has nothing to upload.
            f"{_CONSTANTS}:RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
            # Ray would print each worker's death; the pool logs them.
            "ray._private.worker:listen_error_messages": lambda *_: None,
            # Object ids derive from the job id. If that were always 1, a reference from an earlier Ray could match
            # an object of this one, and free it when it is garbage collected.
            _NEXT_JOB_ID: lambda: ray.JobID.from_int(secrets.randbits(30) + 1),
        }
    return _replaced_if_present(patches)


def rerouted_store(reroute: Callable[[str], str]) -> contextlib.AbstractContextManager[None]:
    """Makes `ray.init` connect to another socket, which `reroute` gives for that of the object store."""
    name = "ray._private.node:Node.plasma_store_socket_name"
    if not isinstance(original := _optional(name), property):
        return contextlib.nullcontext()
    return _replaced_if_present({name: property(lambda node: reroute(original.__get__(node)))})


def reload_settings(*, keep_token: bool = False) -> None:
    """Ray reads its settings and its token from the environment once, and keeps them."""
    _required(_LOAD_CONFIG)("")
    if not keep_token:
        _required(_TOKEN_LOADER).instance().reset_cache()


def connection_identity() -> object:
    """An object that is different after each `ray.init`."""
    return getattr(_cached(_WORKER), "node", None)


def free_gpus() -> dict[str, float] | None:
    """The unreserved GPUs of each node, or None if this Ray does not report them."""
    if (available := _optional("ray._private.state:available_resources_per_node")) is None:
        return None
    return {node: resources.get("GPU", 0) for node, resources in available().items()}


def is_foreign(ref: object) -> bool:
    """Whether a reference is known to come from another Ray."""
    core_worker = getattr(_cached(_WORKER), "core_worker", None)
    try:
        if owner_of := getattr(core_worker, "get_owner_address", None):
            owner_of(ref)
    except ValueError:
        return True
    return False


def object_location(ref: object) -> dict[str, Any]:
    """`object_size` and `node_ids`, as far as this process knows them."""
    locate = getattr(_cached("ray.experimental"), "get_local_object_locations", None)
    return dict(locate([ref]).get(ref, {})) if locate else {}


def soft_affinity(node: str) -> Any:
    """A scheduling strategy that prefers a node, and takes another if that one is lost or has no room."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as Affinity

    spills = "_spill_on_unavailable" in inspect.signature(Affinity).parameters
    return Affinity(node, soft=True, **{"_spill_on_unavailable": True} if spills else {})


# In a worker.


def in_worker() -> bool:
    """Whether this process runs Ray's tasks or an actor."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and _required(f"{_WORKER}.mode") == ray.WORKER_MODE)


def gpu_position() -> int:
    """The index of this worker's GPU on its node."""
    resources = _required(f"{_WORKER}.core_worker.resource_ids")()
    # In a placement group, the resource's name has a suffix.
    return int(next(shares[0][0] for name, shares in resources.items() if name.partition("_group_")[0] == "GPU"))


# In the private Ray's head.


def start_node(folder: Path, agent_port: int) -> tuple[str, dict[str, subprocess.Popen[bytes]]]:
    """Starts a head node on loopback, with no dashboard. Returns its address, and its processes by name."""
    if _required(_MULTI_NODE):
        raise unsupported("cannot be kept to loopback")
    for name in (_NEXT_JOB_ID, _LOAD_CONFIG, _TOKEN_LOADER, "ray._private.node:Node.start_api_server"):
        _required(name)

    class BareNode(_required("ray._private.node:Node")):  # type: ignore[misc]
        def start_api_server(self, *args: Any, **kwargs: Any) -> None:
            """The dashboard is the part of Ray that probes cloud metadata and reports usage."""

    trim_raylet_command()
    try:
        settings = _required("ray._private.parameter:RayParams")(
            node_ip_address="127.0.0.1",
            temp_dir=str(folder),
            session_name="session",
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            # If the agent chose its port, the raylet would wait a second for it. A pool never needs the agent.
            runtime_env_agent_port=agent_port,
        )
        node = BareNode(settings, head=True, shutdown_at_exit=False, spawn_reaper=True)
        return node.address, {name: started[0].process for name, started in node.all_processes.items()}
    except (TypeError, AttributeError) as error:
        raise unsupported(f"starts a node in another way ({error})") from error


def trim_raylet_command() -> None:
    """Makes the raylet start without a dashboard agent, and without an idle Python process for every core."""
    start_process, persist_port = _required(_START_PROCESS), _required("ray._raylet:persist_port")
    services = "METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"
    agent_ports = [_required(f"ray._raylet:{service}_PORT_NAME") for service in services]
    changes = {
        # The raylet requires an agent, and holds its standard input open for as long as it lives.
        "--dashboard_agent_command": subprocess.list2cmdline([sys.executable, "-IS", "-c", "open(0).read()"]),
        # One process becomes the first worker, and one runs a job's first task.
        "--num_prestart_python_workers": "2",
    }

    def start_trimmed(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == "raylet":
            flags = dict(part.partition("=")[::2] for part in command)
            if missing := {"--dashboard_agent_command", "--session_dir", "--node_id"} - flags.keys():
                raise unsupported(f"starts its raylet without {', '.join(sorted(missing))}")
            for port in agent_ports:
                # The raylet waits for the agent's ports, and takes -1 for "not in use".
                persist_port(flags["--session_dir"], flags["--node_id"], port, -1)
            command = [part for part in command if part.partition("=")[0] not in changes]
            command += [f"{flag}={value}" for flag, value in changes.items() if flag in flags]
        return start_process(command, process_type, *args, **kwargs)

    _replace(_START_PROCESS, start_trimmed)
    # It would import all of the dashboard's dependencies, to choose a flag of the agent's.
    if _optional(dependency_check := "ray._private.utils:get_dashboard_dependency_error"):
        _replace(dependency_check, ImportError)
