"""What colocated Python promises about inputs and outputs, and CPU never checks."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding
from jax.tree_util import keystr
from numpy.typing import ArrayLike, NDArray

from faketools._asserts.compare.device_copies import same_bytes
from faketools._asserts.placement.sharding_text import devices_of, unreduced_axes
from faketools._colocated.executor import Outcome, type_name
from faketools._colocated.takeover import Program, is_concrete
from faketools._hosts.shards import Shards
from faketools._util.text import clip, device_names, table

_Typed: TypeAlias = "jax.Array | jax.ShapeDtypeStruct | Shards"
_Named = list[tuple[str, Any]]
"""Leaves as the user gave them, each with its path."""


class Rules:
    """Each check raises a `ValueError` that names the leaves at fault."""

    def __init__(
        self,
        program: Program,
        accelerators: Sequence[jax.Device],
        cpus: Sequence[jax.Device],
    ) -> None:
        self._program = program
        self._devices = set(program.devices)
        self._accelerators, self._cpus = set(accelerators), set(cpus)

    def check_program(self) -> None:
        devices, specs = self._program.devices, self._program.in_specs
        if not (devices and self._devices <= self._cpus):
            raise self._error(
                f"it must run on colocated CPU devices, not on {self._name(devices)}",
                advice="Get them from colocated_cpu_devices(...) inside the fake, and "
                "move the inputs there with jax.device_put.",
            )
        if len(devices) != len(self._devices):
            raise self._error(f"its devices repeat: {self._name(devices)}")
        if tuple(map(type, specs if isinstance(specs, tuple) else ())) != (tuple, dict):
            raise self._error(
                f"in_specs must be a pair (args, kwargs), got {_structure(specs)}",
                advice="For a function of one array, pass in_specs=((spec,), {}).",
            )
        self._check_specs("in_specs", _inputs(specs))
        self._check_devices(_inputs(specs), "inputs", operator.eq)

    def check_inputs(self, args: object, kwargs: object) -> None:
        given, declared = (args, kwargs), self._program.in_specs
        check_concrete(self._program.name, args, kwargs)
        if not _same_structure(given, declared):
            rows = [("in_specs", _structure(declared)), ("given", _structure(given))]
            raise self._error("(args, kwargs) does not match in_specs", rows)
        if rows := self._differences(_inputs(declared), jax.tree.leaves(given)):
            raise self._error("the inputs do not match in_specs", rows)

    def declared_outputs(self) -> object:
        """Calls `out_specs_fn`, as JAX does, with the specs of the inputs."""
        assert self._program.out_specs_fn
        args, kwargs = jax.tree.map(spec_of, self._program.in_specs)
        specs = self._program.out_specs_fn(*args, **kwargs)
        self._check_specs("out_specs_fn", _outputs(specs))
        self._check_devices(_outputs(specs), "declared outputs")
        return jax.tree.map(spec_of, specs)

    def merged_outputs(
        self, outcomes: Sequence[Outcome], expected: tuple[object] | None
    ) -> list[Shards]:
        """Joins the hosts' results. `expected` is `(specs,)`, or None if unknown."""
        first = outcomes[0]
        for outcome in outcomes:
            where = f" on host {outcome.process_index}" if len(outcomes) > 1 else ""
            result = outcome.tree.unflatten(outcome.leaves)
            self._check_arrays(result, where)
            if expected:
                self._check_expected(result, expected[0], where)
            self._check_devices(_outputs(result), f"outputs{where}")
            if outcome is not first:
                self._check_like(
                    result,
                    first.tree.unflatten(first.leaves),
                    f"the output{where} differs from host {first.process_index}'s",
                    "Every host must return its part of the same global arrays.",
                )
        merged = [dataclasses.replace(leaf, data={}) for leaf in _shards(first)]
        hosts = {}
        for outcome in outcomes:
            for whole, part in zip(merged, _shards(outcome), strict=True):
                whole.data.update(part.data)
                hosts.update(dict.fromkeys(part.data, outcome.process_index))
        self._check_copies(_outputs(first.tree.unflatten(merged)), hosts)
        if not expected:
            return merged
        return [
            dataclasses.replace(shards, sharding=spec.sharding)
            for shards, spec in zip(merged, jax.tree.leaves(expected), strict=True)
        ]

    def _check_specs(self, source: str, specs: _Named) -> None:
        rows = [
            (name, clip(repr(spec)))
            for name, spec in specs
            if not isinstance(spec, jax.ShapeDtypeStruct | jax.Array)
            or not isinstance(spec.sharding, jax.sharding.Sharding)
            or isinstance(getattr(spec.sharding, "mesh", 0), jax.sharding.AbstractMesh)
        ]
        if rows:
            raise self._error(
                f"{source} must give specs with shardings on devices",
                rows,
                "Use jax.ShapeDtypeStruct(shape, dtype, sharding=...).",
            )

    def _check_arrays(self, result: object, where: str) -> None:
        if rows := [row for row in _outputs(result) if isinstance(row[1], str)]:
            raise self._error(
                f"every output{where} must be a jax.Array",
                rows,
                "Make one with jax.make_array_from_callback or jax.device_put.",
            )

    def _check_devices(
        self,
        leaves: _Named,
        of: str,
        fits: Callable[[set[jax.Device], set[jax.Device]], bool] = operator.le,
    ) -> None:
        rows = [
            (name, f"on {self._name(devices_of(leaf.sharding))}")
            for name, leaf in leaves
            if not fits(leaf.sharding.device_set, self._devices)
        ]
        if rows:
            devices = self._name(self._program.devices)
            raise self._error(
                f"the {of} must be on the call's devices, {devices}",
                rows,
                "Give each array a sharding over those devices.",
            )

    def _check_expected(self, result: object, specs: object, where: str) -> None:
        if self._program.out_specs_fn:
            problem = f"the output{where} does not match out_specs_fn"
            advice = "A real runtime trusts out_specs_fn. Correct it, or the function."
        else:
            problem = f"the output{where} does not match that of the first call"
            advice = (
                "A real runtime keeps the first call's specs for the same inputs. Pad "
                "the output to a fixed shape."
            )
        self._check_like(result, specs, problem, advice)

    def _check_like(
        self, result: object, specs: object, problem: str, advice: str
    ) -> None:
        if not _same_structure(result, specs):
            rows = [("expected", _structure(specs)), ("got", _structure(result))]
        else:
            rows = self._differences(_outputs(specs), jax.tree.leaves(result))
        if rows:
            raise self._error(problem, rows, advice)

    def _check_copies(
        self, outputs: list[tuple[str, Shards]], hosts: dict[jax.Device, int]
    ) -> None:
        def place(device: jax.Device) -> str:
            several = len(set(hosts.values())) > 1
            return device_names([device]) + several * f" of host {hosts[device]}"

        rows = []
        for name, shards in outputs:
            if pair := _unequal_copies(shards):
                a, b = (shards.data[device] for device in pair)
                index = _first_difference(a, b)
                where = f"at {list(index)} of the shard: " if index else ""
                values = (
                    f"{a[index]} on {place(pair[0])}, {b[index]} on {place(pair[1])}"
                )
                rows.append((name, _type(shards), where + values))
        if rows:
            raise self._error(
                "an output is replicated, but its copies differ",
                rows,
                "Shard it over those devices, or compute the same value on each.",
            )

    def _differences(
        self, specs: _Named, leaves: Iterable[_Typed]
    ) -> list[tuple[str, str]]:
        rows = []
        for (name, spec), leaf in zip(specs, leaves, strict=True):
            if _type(spec) != _type(leaf):
                rows.append((name, f"expected {_type(spec)}, got {_type(leaf)}"))
            elif not _same_sharding(spec.sharding, leaf.sharding, len(spec.shape)):
                wanted, got = (self._sharding(each.sharding) for each in (spec, leaf))
                rows.append((name, f"expected {wanted}, got {got}"))
        return rows

    def _sharding(self, sharding: Sharding) -> str:
        text = f"on {self._name(devices_of(sharding))}"
        if isinstance(sharding, jax.NamedSharding):
            text = f"{sharding.spec} over {dict(sharding.mesh.shape)} {text}"
        if sharding.memory_kind != devices_of(sharding)[0].default_memory().kind:
            text += f" in {sharding.memory_kind} memory"
        return text

    def _name(self, devices: Sequence[jax.Device]) -> str:
        """The two sets of devices have the same ids, so say which this is."""
        if not devices:
            return "an empty list of devices"
        if self._cpus.issuperset(devices):
            return device_names(devices)
        ids = clip(str([device.id for device in devices]), 60)
        if self._accelerators.issuperset(devices):
            return f"the accelerators {ids}"
        return f"devices {ids}, which are not all this fake's CPU devices"

    def _error(
        self, problem: str, rows: Sequence[Sequence[str]] = (), advice: str = ""
    ) -> ValueError:
        return _error(self._program.name, problem, rows, advice)


def check_concrete(name: str, args: object, kwargs: object) -> None:
    rows = [
        (at, "a tracer" if isinstance(leaf, jax.core.Tracer) else type_name(leaf))
        for at, leaf in _inputs((args, kwargs))
        if not is_concrete(leaf)
    ]
    if rows:
        raise _error(
            name,
            "every input must be a concrete jax.Array",
            rows,
            "Call it outside jit and grad, with arrays on the CPU devices. Close over "
            "other values.",
        )


def _error(
    name: str, problem: str, rows: Sequence[Sequence[str]], advice: str
) -> ValueError:
    lines = [f"colocated {name}: {problem}", *table(rows, len(rows))]
    return ValueError("\n".join([*lines, advice] if advice else lines))


def _shards(outcome: Outcome) -> list[Shards]:
    return [leaf for leaf in outcome.leaves if isinstance(leaf, Shards)]


def spec_of(leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)


def _type(leaf: _Typed) -> str:
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def _structure(tree: object) -> str:
    return str(jax.tree.structure(tree)).removeprefix("PyTreeDef(").removesuffix(")")


def _same_structure(a: object, b: object) -> bool:
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def _named(name: str, tree: object) -> _Named:
    return [(name + keystr(at), leaf) for at, leaf in jax.tree.leaves_with_path(tree)]


def _inputs(pair: Any) -> _Named:
    return _named("args", pair[0]) + _named("kwargs", pair[1])


def _outputs(tree: object) -> _Named:
    return _named("output", tree)


def _same_sharding(a: Sharding, b: Sharding, rank: int) -> bool:
    return bool(a.device_set == b.device_set and a.is_equivalent_to(b, rank))


def _unequal_copies(shards: Shards) -> tuple[jax.Device, jax.Device] | None:
    if unreduced_axes(shards.sharding):
        return None  # These are the terms of a sum.
    first: dict[str, jax.Device] = {}
    for device, region in shards.sharding.devices_indices_map(shards.shape).items():
        original = first.setdefault(str(region), device)
        if original is not device and not _same(
            shards.data[original], shards.data[device]
        ):
            return original, device
    return None


def _same(a: ArrayLike, b: ArrayLike) -> bool:
    x, y = np.asarray(a), np.asarray(b)
    return np.array_equal(x, y) if x.dtype.kind in "TU" else same_bytes(x, y)


def _first_difference(
    a: NDArray[np.generic], b: NDArray[np.generic]
) -> tuple[int, ...]:
    index: tuple[int, ...] = ()
    for size in a.shape:
        rows = ((*index, i) for i in range(size))
        index = next(row for row in rows if not _same(a[row], b[row]))
    return index
