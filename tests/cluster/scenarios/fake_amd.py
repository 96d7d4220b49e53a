"""Makes a worker's CPU pass for two GPUs, behind a driver that heeds only `GPU_DEVICE_ORDINAL`, as AMD's does."""

import functools
import os
from dataclasses import replace
from unittest import mock

import ray


def install():
    # Ray has not set the worker's variables yet, and PoCL reads none of them.
    from clserve.runtime.device import discovery

    cpu, handle = next((device, handle) for device, handle in discovery.discover().items() if device.kind == "cpu")

    @functools.cache
    def discover():
        # The better GPU comes first, so that a device's index is not its number.
        visible = sorted(os.environ.get("GPU_DEVICE_ORDINAL", "0,1").split(","), reverse=True)
        given = ",".join(map(str, ray.get_gpu_ids()))
        return {
            replace(cpu, index=index, kind="gpu", name=f"Radeon {number}", address=f"Ray gave {given}"): handle
            for index, number in enumerate(visible)
        }

    mock.patch.object(discovery, "discover", discover).start()
