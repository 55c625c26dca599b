"""Checks that what should be the same on every replica still is."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Misuse, Options, assertion
from faketools._asserts.common.leaves import problems_in
from faketools._asserts.compare import device_copies, mismatches
from faketools._asserts.compare.device_copies import Array, Copy, Parts
from faketools._asserts.compare.enforce import enforce
from faketools._asserts.compare.judge import ValueCheck
from faketools._asserts.compare.rules import Close, checked_tolerance
from faketools._asserts.placement.readable import why_unreadable
from faketools._asserts.placement.sharding_text import devices_of, region_text
from faketools._jax.tracers import concrete_array_type
from faketools._jax.tracing import without_derivatives
from faketools._jax.unknowns import Aspect
from faketools._util.arguments import is_integer
from faketools._util.text import brief, counted, device_names, numbered

_PASS_AXIS = (
    "no leaf has a second copy, so nothing would be checked. For pmap-style state, "
    "with the replicas stacked on the first axis, pass axis=0. For replicated arrays, "
    "use a mesh of several devices, which faketools.fake_devices(n) provides."
)
_GATHER_FIRST = (
    "The copies on this host agree, but it cannot see the others. To compare hosts, "
    "call assert_hosts_agree(tree) on each of them, or, for a tolerance:\n"
    "  own = jax.tree.map(lambda x: x.addressable_data(0), tree)\n"
    "  assert_replicas_equal(multihost_utils.process_allgather(own), axis=0)"
)
_GATHER_REPLICAS = (
    "Those on this host agree, but pmap returns no others. To compare all, pass\n"
    "  multihost_utils.process_allgather(tree, tiled=True)\n"
    "or, to compare only this host's, jax.device_get(tree)."
)

_Holder = TypeVar("_Holder")


class _Version(NamedTuple, Generic[_Holder]):
    """A value, and the devices or the replicas that hold it."""

    parts: Parts
    holders: list[_Holder]


@assertion
def assert_replicas_equal(
    tree: object,
    *,
    axis: int | None = None,
    rtol: float = 0,
    atol: float = 0,
    **options: Unpack[Options],
) -> None:
    """Checks that replicas have not drifted apart, as they do without a `pmean`.

    Each copy is compared with the first, and a NaN equals a NaN. It is an error if
    no leaf has a second copy, or if a copy is on another host.

    Args:
        tree: Arrays. With `axis`, they may be traced under `chexify`.
        axis: With None, the devices' copies of each replicated or partly replicated
            array are compared. With a number, the slices of every leaf along that
            axis are, as for the state that `pmap` returns.
        rtol: The difference allowed, as a fraction of the first copy's magnitude.
        atol: The difference allowed on top of that.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If copies differ. It names each leaf and the odd replicas.
        MisuseError: If no leaf has a second copy, or a copy cannot be read.

    Example:
        >>> state = {"w": np.array([[1.0, 2.0], [1.0, 2.0], [1.0, 5.0]])}
        >>> faketools.assert_replicas_equal(state, axis=0)
        Traceback (most recent call last):
        AssertionError: ... ['w']  f64[3,2]  replica 2 differs from replicas 0, 1: ...
    """
    rule = Close(checked_tolerance("rtol", rtol), checked_tolerance("atol", atol))
    if not (axis is None or is_integer(axis)):
        raise Misuse(f"axis must be None or an integer, got {brief(axis)}.")
    flat = [without_derivatives(leaf) for leaf in leaves.measured(tree)]
    if unreadable := problems_in(flat, lambda leaf: _why_unreadable(leaf, axis)):
        raise leaves.misuse(tree, unreadable, "cannot be read")
    leaves.refuse_unknown(tree, Aspect.VALUES, Aspect.COPIES)

    if axis is None:
        leaves.refuse_unknown(tree, Aspect.SHARDING)
        flat = [leaf if _has_copies(leaf) else None for leaf in flat]
        if all(leaf is None for leaf in flat):
            raise Misuse(_PASS_AXIS)
        problems = problems_in(flat, lambda leaf: _odd_devices(rule, leaf))
    else:
        problems = _without_replicas(flat, axis)
        flat = [None if i in problems else leaf for i, leaf in enumerate(flat)]
        stacks = (x for x in flat if x is not None and x.size)
        if not problems and not any(x.shape[axis] > 1 for x in stacks):
            raise Misuse(
                f"no leaf has a second replica on axis {axis}, so nothing would be "
                "checked. faketools.fake_pmap() runs any number of them on one device."
            )
        traced = {i: x for i, x in enumerate(flat) if isinstance(x, jax.core.Tracer)}
        flat = [None if i in traced else leaf for i, leaf in enumerate(flat)]
        problems |= problems_in(flat, lambda leaf: _odd_replicas(rule, leaf, axis))
        if traced and not problems:
            _check_traced(rule, tree, traced, axis, options)
    if problems:
        between = "devices" if axis is None else "replicas"
        verdict = f"differ between {between} (rtol={rule.rtol:g}, atol={rule.atol:g})"
        raise leaves.failure(tree, dict(sorted(problems.items())), verdict)
    if unseen := problems_in(flat, _unseen_devices):
        verdict = "have copies on other hosts"
        raise leaves.misuse(tree, unseen, verdict, _GATHER_FIRST)
    if axis is not None and (
        local := problems_in(flat, lambda x: _only_local(x, axis))
    ):
        verdict = "have replicas on other hosts"
        raise leaves.misuse(tree, local, verdict, _GATHER_REPLICAS)


def _why_unreadable(leaf: object, axis: int | None) -> str | None:
    is_checked_later = isinstance(leaf, jax.core.Tracer) and axis is not None
    return None if is_checked_later else why_unreadable(leaf)


def _has_copies(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array) or not leaf.size:
        return False
    sharding, terms = leaf.sharding, 1
    if isinstance(sharding, jax.NamedSharding):  # The terms of a sum are not copies.
        terms = math.prod(sharding.mesh.shape[axis] for axis in sharding.spec.unreduced)
    held = math.prod(sharding.shard_shape(leaf.shape)) * sharding.num_devices
    return bool(held > leaf.size * terms)


def _unseen_devices(leaf: object) -> str | None:
    if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
        return None
    own = leaf.sharding.addressable_devices
    remote = [device for device in devices_of(leaf.sharding) if device not in own]
    return f"not seen on {device_names(remote)}"


def _only_local(leaf: object, axis: int) -> str | None:
    """With several hosts, pmap's results have a slice for each local device alone."""
    if jax.process_count() == 1 or not isinstance(leaf, jax.Array):
        return None
    sharding, count = leaf.sharding, jax.local_device_count()
    is_pmaps = isinstance(sharding, jax.NamedSharding) and (
        leaf.shape[axis] == sharding.num_devices == count
    )
    return f"has {count} of {jax.device_count()} replicas" if is_pmaps else None


def _without_replicas(flat: Sequence[object], axis: int) -> dict[int, str]:
    """Names the leaves that are not stacked like the others."""
    sizes, problems = {}, {}
    for i, leaf in enumerate(flat):
        if isinstance(leaf, jax.Array | np.ndarray) and -leaf.ndim <= axis < leaf.ndim:
            sizes[i] = leaf.shape[axis]
        elif leaf is not None:
            problems[i] = f"has no axis {axis}, so it holds no replicas"
    if sizes:
        ((usual, _),) = collections.Counter(sizes.values()).most_common(1)
        for i, size in sizes.items():
            if size != usual:
                problems[i] = f"has {counted(size, 'replica')}, and others {usual}"
    return problems


def _has_identical_copies(leaf: Array) -> bool:
    """A short cut for the usual case: a replicated array that has not drifted."""
    if type(leaf) is not concrete_array_type():  # Keys, or a fake's array.
        return False
    array = cast(jax.Array, leaf)
    if not array.is_fully_replicated:
        return False
    copies = [np.asarray(shard.data) for shard in array.addressable_shards]
    return all(device_copies.same_bytes(copies[0], each) for each in copies[1:])


def _odd_devices(rule: Close, leaf: Array) -> str | None:
    if _has_identical_copies(leaf):
        return None
    found = []
    for region, held in device_copies.read(leaf).items():
        if len(held) == 1:
            continue
        versions = [_Version({region: [copy]}, copy.devices) for copy in held]
        if text := _odd_ones(rule, versions, device_names):
            is_whole = region == device_copies.whole(leaf.shape)
            found.append(text if is_whole else f"in {region_text(region)}, {text}")
    if len(found) > 1:
        return f"{found[0]}; and in {counted(len(found) - 1, 'more shard')}"
    return found[0] if found else None


def _odd_replicas(rule: Close, leaf: Array, axis: int) -> str | None:
    if isinstance(leaf, np.ma.MaskedArray):
        if text := _odd_replicas(Close(), np.ma.getmaskarray(leaf), axis):
            return f"in the mask, {text}"
        leaf = leaf.data
    axis %= leaf.ndim
    order = axis, *range(axis), *range(axis + 1, leaf.ndim)
    # For each part of a replica, the blocks of replicas that the devices hold.
    blocks: dict[device_copies.Region, list[tuple[int, Copy]]] = {}
    for region, held in device_copies.read(leaf).items() if leaf.size else ():
        blocks.setdefault(region[:axis] + region[axis + 1 :], []).extend(
            (region[axis][0], Copy(copy.value.transpose(order), copy.devices))
            for copy in held
        )
    if all(_plainly_agree(rule, stack) for stack in blocks.values()):
        return None
    replicas: dict[int, Parts] = {}
    for rest, stack in blocks.items():
        for start, block in stack:
            for i in range(len(block.value)):
                parts = replicas.setdefault(start + i, {})
                parts.setdefault(rest, []).append(
                    Copy(block.value[i, ...], block.devices)
                )
    versions = [_Version(replicas[i], [i]) for i in sorted(replicas)]
    return _odd_ones(rule, versions, functools.partial(numbered, "replica"))


def _check_traced(
    rule: Close,
    tree: object,
    traced: Mapping[int, jax.Array],
    axis: int,
    options: Mapping[str, object],
) -> None:
    paths, stacks = leaves.paths(tree), list(traced.values())
    firsts = [
        jnp.broadcast_to(jax.lax.slice_in_dim(x, 0, 1, axis=axis % x.ndim), x.shape)
        for x in stacks
    ]

    def summary(bad: list[int]) -> str:
        return (
            f"{len(bad)} of {len(paths)} leaves differ from their first replica "
            f"(rtol={rule.rtol:g}, atol={rule.atol:g}); "
            f"axis {axis} of an index is the replica"
        )

    check = ValueCheck("assert_replicas_equal", options, rule, summary)
    enforce(check, [stacks, firsts], lambda: [paths[i] for i in traced])


def _plainly_agree(rule: Close, stack: list[tuple[int, Copy]]) -> bool:
    """Compares whole blocks at once, which is much faster for many replicas."""
    first = min(stack, key=lambda block: block[0])[1].value[:1]
    for _, block in stack:
        shape = block.value.shape  # For small blocks, to repeat is quicker than a view.
        is_small = block.value.size <= device_copies.BLOCK
        repeated = (
            first.repeat(shape[0], 0) if is_small else np.broadcast_to(first, shape)
        )
        if not device_copies.same_bytes(block.value, repeated) and mismatches.find(
            rule, [device_copies.read(block.value), device_copies.read(repeated)]
        ):
            return False
    return True


def _odd_ones(
    rule: Close,
    versions: Sequence[_Version[_Holder]],
    names: Callable[[list[_Holder]], str],
) -> str | None:
    """Names the holders that differ, blaming as few as possible."""

    def differing(reference: int) -> dict[int, mismatches.Mismatch]:
        found = (
            (i, mismatches.find(rule, [version.parts, versions[reference].parts]))
            for i, version in enumerate(versions)
            if i != reference
        )
        return {i: mismatch for i, mismatch in found if mismatch}

    def holders(chosen: Iterable[int]) -> list[_Holder]:
        return [holder for i in chosen for holder in versions[i].holders]

    odd = differing(0)
    if not odd:
        return None
    # The first may be the odd one itself.
    views = [odd, *map(differing, sorted({min(odd), max(odd)}))]
    odd = min(filter(None, views), key=lambda view: len(holders(view)))
    blamed, others = holders(odd), holders(sorted({*range(len(versions))} - {*odd}))
    number, mismatch = next(iter(odd.items()))
    example = f"on {names(versions[number].holders)}" if len(odd) > 1 else ""
    verb = "differs" if len(blamed) == 1 else "differ"
    return f"{names(blamed)} {verb} from {names(others)}: {mismatch.text(0, example)}"
