"""How much of a device's memory JAX can use."""

from faketools._hardware.description import Chip
from faketools._jax.names import private


def gpu_memory_fraction() -> float:
    """Returns the share of a GPU's memory that JAX would take for arrays."""
    options = private.gpu_plugin_options()
    return float(options.get("memory_fraction", 0.75))


def usable_bytes(chip: Chip) -> int:
    share = gpu_memory_fraction() if chip.platform == "gpu" else 1
    return int((chip.memory_bytes or 0) * share)
