"""Stacks a copy of a tree for each replica, as `pmap` takes it, and undoes that."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from faketools._asserts.common.leaves import is_structure
from faketools._asserts.placement.readable import DELETED, why_unreadable
from faketools._asserts.placement.sharding_text import devices_of
from faketools._jax import meshes
from faketools._jax.arrays import from_host
from faketools._jax.compiled.jit_arguments import UNNAMED_PMAP_AXIS
from faketools._jax.tracing import outside_traces
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.arguments import checked_count
from faketools._util.prng_keys import is_key
from faketools._util.text import brief, describe

_Tree = TypeVar("_Tree")

MAX_REPLICAS = 1 << 20


def replicate(
    tree: _Tree,
    devices: Sequence[jax.Device] | int | None = None,
    *,
    axis_name: Hashable = None,
) -> _Tree:
    """Gives every leaf a new first axis, with one copy for each replica.

    Nothing is compiled, and weak types and random keys are kept.

    Args:
        tree: Arrays and numbers. A callable leaf is left as it is. An object that
            occurs twice, such as a tied `nnx.Param`, is one object in the result too.
        devices: The devices that get one replica each, by default all local ones.
            A number instead stacks that many replicas, uncommitted, on one device,
            as `fake_pmap` and `lockstep` need for more replicas than devices.
        axis_name: The name of the mesh axis that the replicas are split over. Pass
            the one given to `jax.pmap`, if any, or that compiles again for its own
            results. A number of replicas has no mesh, and takes no name.

    Returns:
        A tree of the same structure, as `pmap` takes it.

    Raises:
        TypeError: If a leaf is not an array, a number or a callable, or all are
            callables.
        ValueError: If `devices` repeat, or are not this host's.
        RuntimeError: If an array was deleted.

    Example:
        >>> faketools.replicate({"w": np.ones(3)}, 8)["w"].shape
        (8, 3)
    """
    chosen = jax.local_devices() if devices is None else devices
    if isinstance(chosen, Iterable) and not isinstance(chosen, str):
        name = UNNAMED_PMAP_AXIS if axis_name is None else axis_name
        mesh = jax.sharding.Mesh(_checked_devices(list(chosen)), (name,))
        count, sharding = mesh.size, jax.NamedSharding(mesh, jax.P(name))
    elif isinstance(chosen, int | np.integer):
        count = checked_count("replicate", "devices", chosen, MAX_REPLICAS)
        sharding = None
        if axis_name is not None:
            raise ValueError(
                "replicate: a number of replicas is stacked on one device, with no "
                f"mesh axis to name {brief(axis_name)}. Leave axis_name out, or pass "
                "a list of devices."
            )
    else:
        raise TypeError(
            "replicate: devices must be a list of devices or a number of replicas, "
            f"got {brief(chosen)}."
        )

    def stacked(leaf: jax.Array) -> jax.Array:
        if why_unknown(leaf, Aspect.VALUES):  # A fake has no data to copy.
            return _stacked_on_devices(leaf, count, sharding)
        aval = jax.typeof(leaf)
        value = np.asarray(leaf).astype(aval.dtype, copy=False)[None]
        if sharding is None:
            pieces = [value.repeat(count, axis=0)]
        else:
            pieces = [value.copy() for _ in range(count)]
        shape = (count, *aval.shape)
        return from_host(pieces, shape, weak_type=aval.weak_type, sharding=sharding)

    def of_leaf(path: KeyPath[object], leaf: jax.Array) -> object:
        if is_structure(leaf):
            return leaf
        if isinstance(leaf, jax.core.Tracer):
            return jnp.broadcast_to(leaf, (count, *leaf.shape))
        if not _is_array(leaf):
            raise TypeError(
                f"replicate: {_name(path, leaf)} is not an array or a number."
            )
        if jax.typeof(leaf).dtype == jax.dtypes.float0:  # No device can hold these.
            return np.broadcast_to(leaf, (count, *leaf.shape))
        return _through_key_data(stacked, leaf)

    _data_leaves("replicate", tree)
    return cast(_Tree, _map_keeping_ties(of_leaf, tree))


def unreplicate(tree: _Tree) -> _Tree:
    """Returns the first replica of pmap-style state, as uncommitted arrays.

    The others are not looked at: `assert_replicas_equal(tree, axis=0)` does that.
    Of an array that spans hosts, it takes the first replica that this host holds.

    Args:
        tree: Arrays with the replicas on their first axis. A callable leaf is left as
            it is.

    Returns:
        A tree of the same structure, without that axis.

    Raises:
        ValueError: If the arrays do not share a first axis.
        RuntimeError: If an array was deleted.
        TypeError: If all leaves are callables.

    Example:
        >>> faketools.unreplicate(faketools.replicate({"step": 3}, 8))["step"].item()
        3
    """
    flat = []
    for path, leaf in _data_leaves("unreplicate", tree):
        if not isinstance(leaf, jax.Array | np.ndarray) or leaf.shape[:1] in ((), (0,)):
            raise ValueError(
                f"unreplicate: {_name(path, leaf)} has no first axis with replicas. "
                "Was the tree unreplicated already?"
            )
        flat.append((path, leaf))
    counts = collections.Counter(leaf.shape[0] for _, leaf in flat)
    if len(counts) > 1:
        ((usual, _),) = counts.most_common(1)
        path, leaf = next((p, x) for p, x in flat if x.shape[0] != usual)
        raise ValueError(
            f"unreplicate: {_name(path, leaf)} does not have {usual} replicas on its "
            "first axis, as other leaves do. Was the tree unreplicated already?"
        )

    def of_leaf(_: KeyPath[object], leaf: jax.Array) -> object:
        if is_structure(leaf):
            return leaf
        if isinstance(leaf, jax.core.Tracer | np.ndarray):
            return leaf[0]
        return _through_key_data(_first_replica, leaf)

    return cast(_Tree, _map_keeping_ties(of_leaf, tree))


def _map_keeping_ties(
    function: Callable[[KeyPath[object], jax.Array], object], tree: object
) -> object:
    """`jax.tree.map_with_path`, which would make two objects of one that is shared."""
    # Holding each object keeps its id from being used again.
    mapped: dict[int, tuple[object, object]] = {}

    def within(prefix: KeyPath[object], node: object) -> object:
        def of_part(path: KeyPath[object], part: jax.Array) -> object:
            if not _has_identity(part):
                return function(prefix + path, part)
            if id(part) not in mapped:
                mapped[id(part)] = part, within(prefix + path, part)
            return mapped[id(part)][1]

        return jax.tree.map_with_path(
            of_part, node, is_leaf=lambda x: x is not node and _has_identity(x)
        )

    return within((), tree)


def _has_identity(node: object) -> bool:
    """Whether a node is a mutable object, and not an array or a plain container.

    Those are values to JAX. Each use gets its own copy, so that both can be donated.
    """
    if node is None or isinstance(node, Mapping | Sequence):
        return False
    is_frozen = getattr(getattr(node, "__dataclass_params__", None), "frozen", False)
    return not (jax.tree_util.all_leaves([node]) or is_frozen)


def _data_leaves(function: str, tree: object) -> list[tuple[KeyPath[object], object]]:
    """Returns the leaves that are not callables, if they can all be read."""
    flat = jax.tree.leaves_with_path(tree)
    data = [(path, leaf) for path, leaf in flat if not is_structure(leaf)]
    if flat and not data:
        raise TypeError(
            f"{function}: {_name(*flat[0])} is not an array or a number, and no other "
            "leaf is. If it holds arrays, register its class as a pytree."
        )
    for path, leaf in data:
        if why_unreadable(leaf) == DELETED:
            raise RuntimeError(f"{function}: {_name(path, leaf)} {DELETED}.")
    return data


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufcV"
    return isinstance(leaf, jax.Array | int | float | complex)


def _stacked_on_devices(
    array: jax.Array, count: int, sharding: jax.NamedSharding | None
) -> jax.Array:
    shape = (count, *array.shape)
    with meshes.no_mesh():
        if sharding is None:
            return jnp.broadcast_to(array, shape)
        piece = array[None]
        pieces = [jax.device_put(piece, device) for device in devices_of(sharding)]
        return jax.make_array_from_single_device_arrays(shape, sharding, pieces)


def _first_replica(array: jax.Array) -> jax.Array:
    shard = min(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    holder = shard.data if shard.data.shape[1:] == array.shape[1:] else array
    if why_unknown(array, Aspect.VALUES):
        with meshes.no_mesh():
            return holder[0]
    value = np.array(np.asarray(holder)[0])
    return from_host([value], value.shape, weak_type=array.weak_type)


def _through_key_data(
    function: Callable[[jax.Array], jax.Array], leaf: jax.Array
) -> jax.Array:
    if not (isinstance(leaf, jax.Array) and is_key(leaf)):
        return function(leaf)
    with outside_traces(), meshes.no_mesh():
        data = function(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))


def _checked_devices(devices: list[jax.Device]) -> list[jax.Device]:
    if not all(isinstance(device, jax.Device) for device in devices):
        raise TypeError(
            f"replicate: devices must be JAX devices, got {brief(devices)}."
        )
    if not devices or len(set(devices)) < len(devices):
        raise ValueError(
            f"replicate: devices must be one or more distinct devices, got "
            f"{brief(devices)}. For several replicas on one device, pass their number."
        )
    if any(d.process_index != d.client.process_index() for d in devices):
        raise ValueError(
            "replicate: devices must be this host's, as in jax.local_devices(), since "
            "each host passes pmap its own replicas."
        )
    return devices


def _name(path: KeyPath[object], leaf: object) -> str:
    return f"tree{jax.tree_util.keystr(path)}, {describe(leaf)},"
