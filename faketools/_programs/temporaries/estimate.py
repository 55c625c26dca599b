"""Estimates an accelerator's temporaries from a program that was compiled for a CPU.

The two share the partitioner and most simplifications. This undoes, on the CPU's
schedule, what an accelerator's compiler does differently. It has no fitted constant.

- A CPU widens bfloat16 and 8-bit floats to compute with them. An accelerator does not.
- An accelerator fuses elementwise operations into products and reductions, so it does
  not store what is no smaller than the arrays that it can be computed from.
- It does store a product that is then reduced, which a CPU does in one call.
- It needs no transposed copy for a product or a convolution.
- It rounds before it gathers, if all that is gathered gets rounded.
- It turns a sum over devices, of which each keeps a part, into a reduce-scatter, and
  does not wait to send it together with others.

As on every backend, an elementwise result may overwrite an operand that is not used
again, and a temporary may lie in a result that is written later. A CPU has no memory
kinds, so what a program offloads to the host and fetches back still counts.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from faketools._jax.compiled.buffers import Buffer as Array, in_host_memory
from faketools._programs import hlo
from faketools._programs.hlo import Computation, Instruction, Module
from faketools._programs.temporaries import origins
from faketools._programs.temporaries.lifetimes import (
    LAYOUT_ONLY,
    Buffer,
    Lifetimes,
    Site,
    Value,
    buffers_of,
)

_NARROW = re.compile(r"bf16|f16|f[468]e\w+")
_MOVERS = ("all-gather", "all-to-all", "collective-permute")
# What reads whole buffers, because nothing is fused into it.
_UNFUSED = (
    *_MOVERS,
    *("all-reduce", "reduce-scatter", "convolution", "custom-call"),
    *("while", "conditional", "call", "tuple", "opt-barrier", "sort", "fft"),
    *("scatter", "select-and-scatter", "rng-bit-generator", "send", "outfeed"),
)
# What takes operands that are fused into it, but must itself be stored.
_COSTLY = ("dot", "reduce", "reduce-window", "dynamic-update-slice")
# Only so many temporaries look for room in a result, which takes quadratic time.
_GUESTS = 256


def sizes(
    module: Module, arguments: Sequence[Array], results: Sequence[Array]
) -> dict[Buffer, int]:
    """Returns the buffers that need memory beside the arguments and results."""
    found = _OnAnAccelerator(module)
    returned = found.result if isinstance(found.result, list) else [found.result]
    # Tokens come first, so both are paired from the end.
    given = zip(found.arguments[::-1], arguments[::-1], strict=False)
    made = list(zip(returned[::-1], results[::-1], strict=False))
    temporaries = sorted(found.temporaries(), key=lambda each: -each.array.bytes)
    roomy = [value for value, array in made if array.bytes and not array.reused]
    guests = set(_inside(roomy, temporaries[:_GUESTS]))
    # What lives on the host passes through the device, while it is read or written.
    for value, array in *given, *made:
        if in_host_memory(array.sharding):
            for each in buffers_of(value):
                if each.is_argument:
                    each.start = min(each.first_read, each.end)
                temporaries.append(each)
    return {each: each.array.bytes for each in temporaries if each not in guests}


def _inside(results: list[Value], temporaries: list[Buffer]) -> Iterator[Buffer]:
    guests_of: dict[Buffer, list[Buffer]] = {
        each: [] for each in buffers_of(results) if not each.is_argument
    }
    owners = sorted(guests_of, key=lambda each: each.array.bytes)
    room = {owner: owner.array.bytes for owner in owners}
    for each in temporaries:
        size = each.array.bytes
        for owner in owners:
            if size <= room[owner] and each.end < owner.start:
                others = guests_of[owner]
                if all(o.end < each.start or each.end < o.start for o in others):
                    others.append(each)
                    yield each
                    break


class _OnAnAccelerator(Lifetimes):
    def __init__(self, module: Module) -> None:
        self._stored: dict[str, bool] = {}
        super().__init__(module)

    def _step(self, site: Site, operands: list[Value], operation: str) -> Value:
        if site.instruction.opcode == "all-reduce":
            return self._summed(site, operands)
        return super()._step(site, operands, operation)

    def compute(self, site: Site, operands: list[Value]) -> Value:
        instruction = site.instruction
        sources = tuple(dict.fromkeys(buffers_of(operands)))
        if self._is_fused_away(site, sources):
            return sources
        result = super().compute(site, operands)
        for buffer in buffers_of([result, *self._products_inside(instruction)]):
            if buffer.start == self.now and not buffer.is_argument:
                narrow = self._narrow_type(buffer.writes[0])
                if narrow and buffer.array.dtype in ("f32", "f16"):
                    buffer.array = buffer.array._replace(dtype=narrow)
                if self.kinds(instruction).isdisjoint((*_UNFUSED, "dot")):
                    # It takes over from an operand that ends here, if there is one.
                    buffer.start += 0.5
                    buffer.end += 0.5
        return result

    def _products_inside(self, instruction: Instruction) -> Iterator[Value]:
        if {"dot", "reduce"} <= self.kinds(instruction):
            body = self.module.called(instruction, "calls")
            for each in body.values():
                if each.opcode == "dot" and each is not body.root:
                    yield self.allocate(Site(body, each, ()), each.shape)

    def _summed(self, site: Site, operands: list[Value]) -> Value:
        """Sums each operand in place, as soon as it is ready."""
        results: list[Value] = []
        for i, operand in enumerate(operands):
            index = (i,) if site.instruction.shape.startswith("(") else ()
            shape = hlo.elements(site.instruction.shape)[i]
            part = site._replace(element=index)
            result = self.allocate(part, shape)
            uses = list(self._uses(part, through=("convert", *LAYOUT_ONLY)))
            for buffer in buffers_of(result):
                dtype = self._narrow_type(part) or buffer.array.dtype
                buffer.array = buffer.array._replace(dtype=dtype)
                sources = list(buffers_of(operand))
                for source in sources:
                    if source.array.shape == buffer.array.shape:
                        source.array = min(source.array, buffer.array, key=_bytes)
                buffer.start = max((s.end for s in sources), default=self.now) + 0.25
                if uses and all(use.opcode == "dynamic-slice" for use in uses):
                    kept = max((hlo.arrays(use.shape)[0] for use in uses), key=_bytes)
                    buffer.array = buffer.array._replace(shape=kept.shape)
            results.append(result)
        return results if site.instruction.shape.startswith("(") else results[0]

    def _only_rearranges(self, instruction: Instruction) -> bool:
        """Whether the CPU has put it in, to get the type or layout that it needs."""
        if instruction.opcode == "fusion":
            body = self.module.called(instruction, "calls").values()
            return all(
                each.opcode == "parameter" or _is_the_cpus(each) for each in body
            )
        return _is_the_cpus(instruction)

    def _is_fused_away(self, site: Site, sources: tuple[Buffer, ...]) -> bool:
        scope, instruction, _ = site
        if instruction.shape.startswith("(") or self._is_stored(scope, instruction):
            return False
        if self._only_rearranges(instruction):
            return True
        if not self.kinds(instruction).isdisjoint((*_UNFUSED, *_COSTLY)):
            return False
        arrays = hlo.arrays(instruction.shape)
        if not arrays:
            return False
        own = arrays[0]._replace(dtype=self._narrow_type(site) or arrays[0].dtype)
        # Operands with fewer elements are broadcast, and too small to matter.
        count = math.prod(own.shape)
        kept = [
            each
            for each in sources
            if math.prod(each.array.shape) >= count and not each.is_argument
        ]
        return sum(each.array.bytes for each in kept) <= own.bytes

    def _is_stored(self, scope: Computation, value: Instruction) -> bool:
        """Whether something needs this very value in memory."""
        if value.name not in self._stored:
            passes_on = self._only_rearranges(value)
            self._stored[value.name] = value is scope.root or any(
                self._needs_stored(scope, user, value, passes_on)
                for user in scope.users[value.name]
            )
        return self._stored[value.name]

    def _needs_stored(
        self, scope: Computation, user: Instruction, value: Instruction, is_copy: bool
    ) -> bool:
        kinds = self.kinds(user)
        if user.opcode == "bitcast":
            return user is scope.root or any(
                self._needs_stored(scope, each, user, is_copy)
                for each in scope.users[user.name]
            )
        if "dynamic-update-slice" in kinds and user.shape == value.shape:
            return True
        if is_copy:
            if "convert" in self.kinds(value) and self._loop_reads(scope, user, value):
                return False  # The CPU has moved its widening out of the loop.
            return not kinds.isdisjoint(("tuple", "while", "conditional", "call"))
        if self._only_rearranges(user):
            return not self._is_stored(scope, user) and any(
                self._needs_stored(scope, each, user, False)
                for each in scope.users[user.name]
            )
        return not kinds.isdisjoint(_UNFUSED)

    def _loop_reads(
        self, scope: Computation, state: Instruction, value: Instruction
    ) -> bool:
        """Whether `state` starts a loop that passes `value` from turn to turn."""
        loops = [each for each in scope.users[state.name] if each.opcode == "while"]
        if state.opcode != "tuple" or not loops:
            return False
        index = state.operands().index(value.name)
        body = self.module.called(loops[0], "body")
        if body.root.opcode != "tuple":
            return False
        return body[body.root.operands()[index]].attributes.get("index") == str(index)

    def _narrow_type(self, site: Site) -> str | None:
        """Returns the type that the CPU has widened a value from, if it has."""
        steps = origins.chain(self.module, site)
        for step, source in itertools.pairwise(steps):
            if step.opcode == "convert":
                dtype = _dtype(source)
                if _is_the_cpus(step) and _NARROW.fullmatch(dtype):
                    return dtype
                break
        uses = list(self._uses(site, through=(*LAYOUT_ONLY, "dynamic-slice")))
        types = {_dtype(use) if use.opcode == "convert" else "" for use in uses}
        dtype = types.pop() if len(types) == 1 else ""
        is_moved = site.instruction.opcode in _MOVERS
        is_rounded = _NARROW.fullmatch(dtype) and (
            is_moved or all(map(_is_the_cpus, uses))
        )
        return dtype if is_rounded else None

    def _uses(self, site: Site, through: tuple[str, ...]) -> Iterator[Instruction]:
        """Yields what reads a value, inside fusions too, and past `through`."""
        scope, value, index = site
        if value is scope.root:
            yield value
        for user in scope.users[value.name]:
            if index:
                if user.attributes.get("index", str(index[0])) == str(index[0]):
                    yield from self._uses(Site(scope, user, index[1:]), through)
            elif user.opcode == "fusion":
                body = self.module.called(user, "calls")
                inner = body.parameters[user.operands().index(value.name)]
                for use in self._uses(Site(body, inner, ()), through):
                    if use is body.root and use.opcode in (*through, "parameter"):
                        yield from self._uses(Site(scope, user, ()), through)
                    else:
                        yield use
            elif user.opcode in through:
                yield from self._uses(Site(scope, user, ()), through)
            else:
                yield user


def _is_the_cpus(instruction: Instruction) -> bool:
    """A conversion of the program's own is named for a JAX operation."""
    if instruction.opcode != "convert":
        return instruction.opcode in LAYOUT_ONLY
    return "convert_element_type" not in instruction.name


def _dtype(instruction: Instruction) -> str:
    return instruction.shape.partition("[")[0]


def _bytes(array: hlo.Array) -> int:
    return array.bytes
