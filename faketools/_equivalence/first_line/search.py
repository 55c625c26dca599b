"""Walks back from results that differ, to the places where the differences begin."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from faketools._asserts.compare import device_copies
from faketools._asserts.compare.device_copies import Copy
from faketools._asserts.compare.rules import widened
from faketools._equivalence import results
from faketools._equivalence.first_line.graph import Graph, Operation, Value
from faketools._equivalence.results import Leaf, Tolerance

# An operation is blamed only if it makes a difference this many times larger.
_JUMP = 10
_COMMUTATIVE = {"add", "add_any", "mul", "max", "min", "multiply"}


class Pair(NamedTuple):
    """A value of the run under test, and its counterpart in the reference."""

    got: Value
    wanted: Value


class Origin(NamedTuple):
    """Values that differ, though nothing that they were computed from does."""

    pair: Pair
    # The operation that made both, or None if they come from different code.
    operation: Operation | None
    # The operation that takes them, or None for a result.
    consumer: Operation | None
    constants: Sequence[Pair] = ()
    # For each run, the operations just before, whose values have no counterparts.
    unshared: tuple[Sequence[Operation], Sequence[Operation]] = (), ()
    # Whether the way here led past code that only one run has. Beyond that, nothing
    # but the order in which a line ran says which values belong together.
    is_by_order: bool = False
    # The lines on that way which the other run never reaches.
    later_lines: tuple[str, ...] = ()

    @property
    def order(self) -> float:
        last = self.pair.got.producer if self.operation else self.consumer
        return last.number if last else np.inf


class _Way(NamedTuple):
    """Values that the walk has reached, and what their `Origin` says of the way."""

    pair: Pair
    consumer: Operation | None = None
    is_by_order: bool = False
    later_lines: tuple[str, ...] = ()


class Difference(NamedTuple):
    # The worst element, or "" if the values agree.
    text: str
    # Its size in relation to the values, whether or not they agree.
    size: float


def key_of(operation: Operation) -> Hashable:
    place = operation.place
    return place.line, operation.kind.name, place.is_backward, place.is_recomputed


class Search:
    """With `padded`, arrays of other sizes are compared where they overlap."""

    def __init__(self, got: Graph, wanted: Graph, tolerance: Tolerance, padded: bool):
        self.got, self.wanted = got, wanted
        self._tolerance, self._padded = tolerance, padded
        self.difference = functools.cache(self._difference)
        # Operations are partners if their line runs equally often in both runs.
        self._partners: dict[Operation, Operation] = {}
        self.by_key, theirs = _by_key(got), _by_key(wanted)
        self._theirs_by_key = theirs
        lines = ({each.place.line for each in g.operations} for g in (got, wanted))
        self._shared_lines = set.intersection(*lines)
        for key, ours in self.by_key.items():
            if len(ours) == len(theirs[key]) or got.is_cut_short:
                self._partners |= zip(ours, theirs[key], strict=False)
                self._partners |= zip(theirs[key], ours, strict=False)

    def origins(self, paths: Iterable[str]) -> list[Origin]:
        """Returns the origins of the differences in these results, earliest first."""
        pending = [_Way(pair) for pair in self._starts(list(paths))]
        found, seen = [], set()
        while pending:
            pair, consumer, is_by_order, later = pending.pop()
            if pair in seen:
                continue
            seen.add(pair)
            ours, theirs = pair.got.producer, pair.wanted.producer
            if ours and theirs and self._are_counterparts(ours, theirs):
                earlier, origin = self._examine(pair, ours, theirs)
                consumer = ours
            else:
                earlier, origin, between = self._bridge(pair, consumer)
                if earlier:
                    lines = (each.place.line for each in between)
                    own = (line for line in lines if line not in self._shared_lines)
                    is_by_order, later = True, tuple(dict.fromkeys([*own, *later]))
            pending += [_Way(each, consumer, is_by_order, later) for each in earlier]
            if origin:
                found.append(
                    origin._replace(is_by_order=is_by_order, later_lines=later)
                )
        return sorted(found, key=lambda origin: origin.order)

    def is_reordered(self, origin: Origin) -> bool:
        """Whether both runs have both values at this line, only at other times."""
        operation = origin.operation or origin.consumer
        if not (origin.is_by_order and operation):
            return False
        values_of = operator.attrgetter("outputs" if origin.operation else "inputs")
        if origin.pair.got not in values_of(operation):
            return False
        i = values_of(operation).index(origin.pair.got)
        ours, theirs = (
            [
                v
                for each in by_key[key_of(operation)]
                for v in values_of(each)[i : i + 1]
            ]
            for by_key in (self.by_key, self._theirs_by_key)
        )

        def agreeing(pairs: Iterable[Pair]) -> int:
            return sum(not d.text for d in map(self.difference, pairs) if d)

        # A run that repeats itself, as after a bad resume, has one of them more often.
        return all(
            0
            < agreeing(Pair(x, v) for v in ours)
            == agreeing(Pair(x, v) for v in theirs)
            for x in origin.pair
        )

    def _starts(self, paths: list[str]) -> list[Pair]:
        ours, theirs = self.got.results, self.wanted.results
        pairs = [Pair(ours[p], theirs[p]) for p in paths if p in ours and p in theirs]
        if not pairs:  # They were computed further outside JAX.
            pairs = self._differing(
                filter(None, map(self._counterpart, self.got.unused))
            )
        return [p for p in pairs if (found := self.difference(p)) and found.size]

    def _are_counterparts(self, ours: Operation, theirs: Operation) -> bool:
        if self._partners.get(ours) is theirs:
            return True
        a, b = ours.place, theirs.place
        if (a.line, a.is_backward, ours.kind.name) != (
            b.line,
            b.is_backward,
            theirs.kind.name,
        ):
            return False
        if a.is_recomputed != b.is_recomputed:
            return True
        # Autodiff may cut one shard_map into more pieces on one mesh than on another.
        return ours.kind.is_opaque and ours not in self._partners

    def _examine(
        self, pair: Pair, ours: Operation, theirs: Operation
    ) -> tuple[list[Pair], Origin | None]:
        """Returns the inputs that differ, or else the operation, if it is to blame."""
        pairs, loose = self._paired_inputs(ours, theirs)
        further, unshared = self._upstream(loose, ours)
        differing = self._differing(pairs + further)
        constants = [p for p in differing if all(map(_is_constant, p))]
        if earlier := [p for p in differing if p not in constants]:
            return earlier, None
        agreeing = (self.difference(p) for p in pairs + further if p not in constants)
        before = max((each.size for each in agreeing if each), default=0.0)
        after = self.difference(pair) if self.leaves(pair) else None
        is_suspect = (
            ours.kind.is_opaque
            or ours.kind.settings != theirs.kind.settings
            or any(p.got.shape != p.wanted.shape for p in pairs)
            or constants
            or unshared
            or not before
        )
        # Otherwise it merely magnifies rounding, as `argmax` or a cancellation does.
        if not (is_suspect and after and after.size > _JUMP * before):
            return [], None
        return [], Origin(pair, ours, None, constants, (unshared, ()))

    def _bridge(
        self, pair: Pair, consumer: Operation | None
    ) -> tuple[list[Pair], Origin | None, list[Operation]]:
        """Looks past code that only one of the runs has, and returns that code too."""
        further, ours = self._upstream([pair.got])
        others, theirs = self._upstream([pair.wanted])
        further += [Pair(each.wanted, each.got) for each in others]
        if earlier := self._differing(further):
            return earlier, None, ours + theirs
        if pair.got.type != pair.wanted.type or not self.leaves(pair):
            return [], None, []
        return [], Origin(pair, None, consumer, (), (ours, theirs)), []

    def _paired_inputs(
        self, ours: Operation, theirs: Operation
    ) -> tuple[list[Pair], list[Value]]:
        """Returns the inputs that have counterparts, and ours that have none."""
        loose = [v for v in ours.inputs if _is_residual(v, ours)]
        mine = [_unscaled(v, ours) for v in ours.inputs if v not in loose]
        others = [
            _unscaled(v, theirs) for v in theirs.inputs if not _is_residual(v, theirs)
        ]
        in_order = len(mine) == len(others) and not ours.kind.is_opaque
        pairs = []
        for i, value in enumerate(mine):
            choices = others[i : i + 1] + others
            if in_order and ours.kind.name not in _COMMUTATIVE:
                choices = choices[:1]
            if pair := self._best([Pair(value, other) for other in choices]):
                pairs.append(pair)
            else:
                loose.append(value)
        return pairs, loose

    def _best(self, pairs: list[Pair]) -> Pair | None:
        """Prefers values of one origin, and then values that agree."""
        related = []
        for pair in pairs:
            ours, theirs = pair.got.producer, pair.wanted.producer
            if ours and self._partners.get(ours) is theirs is not None:
                related.append(pair)
        pairs = [pair for pair in related or pairs if self.difference(pair)]
        agreeing = (pair for pair in pairs if not self._differing([pair]))
        return next(agreeing, pairs[0] if pairs else None)

    def _counterpart(self, value: Value) -> Pair | None:
        """Takes a value of either run, which comes first in the pair."""
        if not value.producer or value.producer not in self._partners:
            return None
        outputs = self._partners[value.producer].outputs
        if len(outputs) != len(value.producer.outputs):
            return None
        other = outputs[value.producer.outputs.index(value)]
        return Pair(value, other) if value.type == other.type else None

    def _upstream(
        self, values: Sequence[Value], consumer: Operation | None = None
    ) -> tuple[list[Pair], list[Operation]]:
        """Returns the nearest values with counterparts, and the operations between."""
        pairs, between = [], dict[Operation, None]()
        pending = [(v, bool(consumer and _is_residual(v, consumer))) for v in values]
        while pending:
            value, is_residual = pending.pop()
            if not is_residual and (pair := self._counterpart(value)):
                pairs.append(pair)
            elif (producer := value.producer) and producer not in between:
                between[producer] = None
                pending += [(v, _is_residual(v, producer)) for v in producer.inputs]
        return pairs, sorted(between, key=lambda operation: operation.number)

    def _differing(self, pairs: Iterable[Pair]) -> list[Pair]:
        return [p for p in pairs if (found := self.difference(p)) and found.text]

    def leaves(self, pair: Pair) -> tuple[Leaf, Leaf] | None:
        got, wanted = (self.got.load(v) or self.wanted.load(v) for v in pair)
        if got is None or wanted is None:
            return None
        if got.type == wanted.type:
            return got, wanted
        a, b = got.whole(), wanted.whole()
        if not self._padded or (a.ndim, a.dtype) != (b.ndim, b.dtype):
            return None
        shape = tuple(map(min, a.shape, b.shape))
        region, cut = device_copies.whole(shape), tuple(map(slice, shape))
        return (
            got._replace(parts={region: [Copy(a[cut], [])]}),
            wanted._replace(parts={region: [Copy(b[cut], [])]}),
        )

    @np.errstate(all="ignore")
    def _difference(self, pair: Pair) -> Difference | None:
        """Returns None for values that cannot be compared."""
        if pair.got.type != pair.wanted.type and not self._padded:
            return None
        if (both := self.leaves(pair)) is None:
            is_drift = pair.got.has_drifted and pair.got.type == pair.wanted.type
            return Difference("its copies differ", np.inf) if is_drift else None
        got, wanted = both
        precision = max(
            pair.got.precision, pair.wanted.precision, self._tolerance.precision
        )
        rule = self._tolerance._replace(precision=precision).rule(got, wanted)
        # A NaN that both runs have may be masked later.
        text = results.mismatch(dataclasses.replace(rule, equal_nan=True), got, wanted)
        return Difference(text, _relative_size(got, wanted))


def _relative_size(got: Leaf, wanted: Leaf) -> float:
    """Leaves out equal elements, since those of a mask would dwarf the others."""
    reference, size = widened(wanted.whole()), 0.0
    for region, copies in got.parts.items():
        b = np.asarray(reference[results.index_of(region)])
        for a in (widened(copy.value) for copy in copies):
            if (differs := (a != b) & ((a == a) | (b == b))).any():
                if not wanted.precision:
                    return np.inf
                x, y = a[differs].astype(complex), b[differs].astype(complex)
                ratio = np.linalg.norm(x - y) / np.linalg.norm(y)
                size = max(size, float(np.nan_to_num(ratio, nan=np.inf, posinf=np.inf)))
    return size


def _by_key(graph: Graph) -> dict[Hashable, list[Operation]]:
    found = collections.defaultdict(list)
    for operation in graph.operations:
        found[key_of(operation)].append(operation)
    return found


def _is_constant(value: Value) -> bool:
    return value.producer is None and not value.argument


def _unscaled(value: Value, consumer: Operation) -> Value:
    """Without `check_vma`, JAX divides a shard_map's cotangent among the devices."""
    producer, place = value.producer, consumer.place
    if producer and consumer.kind.call is not None and place.is_backward:
        return (
            producer.inputs[0]
            if key_of(producer) == (place.line, "div", True, False)
            else value
        )
    return value


def _is_residual(value: Value, consumer: Operation) -> bool:
    """Whether one piece of a shard_map hands the value to another, as autodiff does.

    Such a value is each device's own, and means something else on another mesh.
    """
    producer = value.producer
    if not producer or producer.kind.call is None or consumer.kind.call is None:
        return False
    if producer.place.line != consumer.place.line:
        return False
    if producer.place.is_backward != consumer.place.is_backward:
        return True
    same_call = producer.kind.call is consumer.kind.call
    return same_call and producer.kind.part is not consumer.kind.part
