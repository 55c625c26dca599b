"""How much of a device's memory JAX can use.

For GPUs this follows JAX's page "GPU memory allocation", and XLA's
xla/pjrt/gpu/allocator_config.h. The options come from the installed jaxlib.
"""

import math
import os
import re

from faketools._hardware.description import Chip
from faketools._jax.names import private

_DEFAULT_FRACTION = "0.75"
# These allocators ask the driver for each array, and keep no pool to limit.
_WITHOUT_A_POOL = "platform", "address"
_NUMBER = r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
# `0.75` is fixed, `0.75+` may grow to all the memory, and `0.75-0.9` to 90%.
_POLICY = re.compile(rf"{_NUMBER}(?:(\+)\s*|-{_NUMBER})?")
_POLICY_FLAG = "xla_gpu_memory_fraction_policy"
_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


def usable_bytes(chip: Chip) -> int:
    share = gpu_memory_fraction() if chip.platform == "gpu" else 1
    return int((chip.memory_bytes or 0) * share)


def gpu_memory_fraction() -> float:
    """Returns the largest share of a GPU's memory that JAX would take for arrays.

    Raises:
        ValueError: The environment has a setting with which JAX would not start.
    """
    for variable in _VARIABLES:
        _check_fraction(variable)
    options = private.gpu_plugin_options()
    allocator = options.get("allocator", "default")
    if allocator in _WITHOUT_A_POOL:
        return 1.0
    given = options.get("memory_fraction_policy", options.get("memory_fraction"))
    start, most = _limits(_xla_flag(_POLICY_FLAG) or str(given or _DEFAULT_FRACTION))
    is_default_pool = allocator in ("default", "bfc")
    if is_default_pool and _is_true(os.environ.get("TF_FORCE_UNIFIED_MEMORY", "")):
        return max(1.0, start)  # What the GPU cannot hold spills to the host.
    grows = (
        is_default_pool
        and options.get("preallocate", True)
        and _is_true(_xla_flag("xla_gpu_enable_allocator_spatial_partitioning") or "1")
        and not _is_true(_xla_flag("xla_gpu_enable_nccl_user_buffers_in_default_space"))
    )
    return min(1.0, most if grows else start)


def _check_fraction(variable: str) -> None:
    text = os.environ.get(variable) or _DEFAULT_FRACTION
    try:
        is_valid = 0 < float(text) < math.inf
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{variable}={text!r} cannot be read: JAX takes a positive number, such as "
            "0.9 for 90% of a GPU's memory. Correct it, or unset it."
        )


def _limits(policy: str) -> tuple[float, float]:
    """Returns the share that JAX's pool starts with, and that to which it may grow."""
    if found := _POLICY.fullmatch(policy):
        start = float(found[1])
        most = 1.0 if found[2] else float(found[3] or start)
        if 0 < start == most or 0 < start < most <= 1:
            return start, most
    raise ValueError(
        f"--{_POLICY_FLAG}={policy} in XLA_FLAGS cannot be read. XLA takes a fixed "
        "share (0.9), one that may grow (0.75+) or a range (0.75-0.9)."
    )


def _xla_flag(name: str) -> str:
    """Returns a flag's last value in `XLA_FLAGS`, or "" if it is not there."""
    found = re.findall(rf"--{name}(?:=(\S*)|(?!\S))", os.environ.get("XLA_FLAGS", ""))
    return (found[-1].strip("'\"") or "true") if found else ""


def _is_true(text: str) -> bool:
    return text.lower() in ("1", "true")
