"""Type aliases for annotations."""

# `Union` accepts a quoted name beside it, as in `Array | "Later"`, and `|` does not.
# ruff: noqa: UP007

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ForwardRef, TypeAlias, Union

import jax
import numpy as np

ArrayNumpy: TypeAlias = np.ndarray
"""A NumPy array."""
ArrayDevice: TypeAlias = jax.Array
"""A JAX array."""
ArraySharded: TypeAlias = jax.Array
"""A JAX array that is split over devices."""
ArrayBatched: TypeAlias = jax.Array
"""A JAX array inside `vmap`."""
PRNGKey: TypeAlias = jax.Array
"""A random key."""

Array: TypeAlias = Union[jax.Array, np.ndarray, np.bool_, np.number]
"""A JAX array, or a NumPy array or scalar."""
Scalar: TypeAlias = Union[float, int]
"""A Python number."""
Numeric: TypeAlias = Union[Array, Scalar]
"""An `Array` or a `Scalar`."""

ArrayDType: TypeAlias = jax.typing.DTypeLike
"""A dtype, or what converts to one."""
Shape: TypeAlias = Sequence[Union[int, Any]]
"""The sizes of dimensions. One may be symbolic, and so no integer."""
Device: TypeAlias = jax.Device
"""A device of JAX."""
PyTreeDef: TypeAlias = jax.tree_util.PyTreeDef
"""The structure of a pytree."""

if TYPE_CHECKING:
    ArrayTree: TypeAlias = Union[
        Numeric, complex, Iterable["ArrayTree"], Mapping[Any, "ArrayTree"]
    ]
    """Nested iterables and mappings of arrays and numbers."""
    ArrayDeviceTree: TypeAlias = Union[
        ArrayDevice, Iterable["ArrayDeviceTree"], Mapping[Any, "ArrayDeviceTree"]
    ]
    """Nested iterables and mappings of JAX arrays."""
    ArrayNumpyTree: TypeAlias = Union[
        ArrayNumpy, Iterable["ArrayNumpyTree"], Mapping[Any, "ArrayNumpyTree"]
    ]
    """Nested iterables and mappings of NumPy arrays."""
else:

    def _tree(name, *leaves):
        # With its module named, `typing.get_type_hints` resolves it from anywhere.
        subtree = ForwardRef(name, module=__name__)
        return Union[*leaves, Iterable[subtree], Mapping[Any, subtree]]

    ArrayTree = _tree("ArrayTree", Numeric, complex)
    ArrayDeviceTree = _tree("ArrayDeviceTree", ArrayDevice)
    ArrayNumpyTree = _tree("ArrayNumpyTree", ArrayNumpy)
