"""The parts of `jax.extend` that faketools uses, from the modules that define them.

Importing `jax.extend` can add fields to the key of JAX's caches. All that the user
had compiled would be compiled again, and trace and compilation counts would be off.
"""

from typing import TYPE_CHECKING

from faketools._jax.names import private

if TYPE_CHECKING:
    from jax.extend import core, source_info_util
else:
    core = private.core
    source_info_util = private.source_info_util

__all__ = ["core", "source_info_util"]
