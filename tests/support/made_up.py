"""Fake device descriptions."""

from dataclasses import replace

from clserve.runtime.devices import Device

NVIDIA = Device(0, "NVIDIA RTX 4090", "gpu", "NVIDIA Corporation", "NVIDIA CUDA", "550", 128, 24 << 30, "0000:17:00")
CPU = Device(0, "pthread-AMD EPYC", "cpu", "AuthenticAMD", "Portable Computing Language", "3.0", 8, 8 << 30, None)
SIMULATOR = replace(CPU, name="Oclgrind Simulator", platform="Oclgrind")
