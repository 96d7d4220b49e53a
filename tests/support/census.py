"""What else runs in a scenario's own process table."""

import psutil


def other_processes():
    me = psutil.Process()
    own = {me.pid, *(parent.pid for parent in me.parents())}
    return [
        process.info
        for process in psutil.process_iter(["pid", "cmdline", "status"])
        if process.pid not in own and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def ray_process(name, driver=None):
    """A process of a driver's private Ray, by its name or as "head"."""
    descendants = psutil.Process(driver).children(recursive=True)
    if name == "head":
        return next(process for process in descendants if "clserve.cluster.head" in process.cmdline())
    return next(process for process in descendants if process.name() == name)
