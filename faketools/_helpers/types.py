"""Type aliases for annotations."""

# `Union` accepts a quoted name beside it, as in `Array | "Later"`, and `|` does not.
# ruff: noqa: UP007

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ForwardRef, TypeAlias, Union

import jax
import numpy as np

ArrayNumpy: TypeAlias = np.ndarray
ArrayDevice: TypeAlias = jax.Array
ArraySharded: TypeAlias = jax.Array
ArrayBatched: TypeAlias = jax.Array
PRNGKey: TypeAlias = jax.Array

Array: TypeAlias = Union[jax.Array, np.ndarray, np.bool_, np.number]
Scalar: TypeAlias = Union[float, int]
Numeric: TypeAlias = Union[Array, Scalar]

ArrayDType: TypeAlias = jax.typing.DTypeLike
# A dimension can be symbolic, so it is not always an int.
Shape: TypeAlias = Sequence[Union[int, Any]]
Device: TypeAlias = jax.Device
PyTreeDef: TypeAlias = jax.tree_util.PyTreeDef

if TYPE_CHECKING:
    ArrayTree: TypeAlias = Union[
        Numeric, complex, Iterable["ArrayTree"], Mapping[Any, "ArrayTree"]
    ]
    ArrayDeviceTree: TypeAlias = Union[
        ArrayDevice, Iterable["ArrayDeviceTree"], Mapping[Any, "ArrayDeviceTree"]
    ]
    ArrayNumpyTree: TypeAlias = Union[
        ArrayNumpy, Iterable["ArrayNumpyTree"], Mapping[Any, "ArrayNumpyTree"]
    ]
else:

    def _tree(name, *leaves):
        # With its module named, `typing.get_type_hints` resolves it from anywhere.
        subtree = ForwardRef(name, module=__name__)
        return Union[*leaves, Iterable[subtree], Mapping[Any, subtree]]

    ArrayTree = _tree("ArrayTree", Numeric, complex)
    ArrayDeviceTree = _tree("ArrayDeviceTree", ArrayDevice)
    ArrayNumpyTree = _tree("ArrayNumpyTree", ArrayNumpy)
