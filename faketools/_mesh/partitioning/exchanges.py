"""Finds the results that depend on a collective which the partitioner added.

It adds one on the belief that a replicated value is the same on every device. Where
copies have drifted apart, what it then mixes depends on how it split the work.
"""

import functools

from faketools._programs import hlo

# XLA's collectives, and the endings of the primitives by which a user asks for each.
_PRIMITIVES = {
    "all-reduce": ("psum", "psum_invariant", "pmax", "pmin"),
    "all-gather": ("all_gather", "all_gather_invariant", "all_gather_reduced"),
    "all-to-all": ("all_to_all",),
    "collective-permute": ("ppermute",),
    "reduce-scatter": ("reduce_scatter",),
}


def has_any(text: str) -> bool:
    [module] = hlo.parse(text)
    scopes = module.computations.values()
    return any(_is_added(each, scope) for scope in scopes for each in scope.values())


def results_after(text: str) -> set[int]:
    """Takes a compiled program's text. A loop or a call counts as one operation."""
    [module] = hlo.parse(text)

    @functools.cache
    def holds_one(name: str) -> bool:
        scope = module.computations[name]
        return any(is_or_holds_one(each, scope) for each in scope.values())

    def is_or_holds_one(instruction: hlo.Instruction, scope: hlo.Computation) -> bool:
        return _is_added(instruction, scope) or any(
            map(holds_one, instruction.callees())
        )

    main, after = module.computations[module.entry], set[str]()
    for name, instruction in main.items():  # Operands come before their users.
        if is_or_holds_one(instruction, main) or after & set(instruction.operands()):
            after.add(name)
    if main.root.opcode == "tuple":
        return {i for i, name in enumerate(main.root.operands()) if name in after}
    count = max(1, len(hlo.elements(main.root.shape)))
    return set(range(count if main.root.name in after else 0))


def _is_added(instruction: hlo.Instruction, scope: hlo.Computation) -> bool:
    if instruction.opcode not in _PRIMITIVES:
        return False
    if not _path(instruction).endswith(_PRIMITIVES[instruction.opcode]):
        return True
    # XLA merges all-reduces, and names the lot after one of them.
    operands = [scope[name] for name in instruction.operands()]
    is_merged = instruction.opcode == "all-reduce" and len(operands) > 1
    return is_merged and not all("shard_map/" in _path(each) for each in operands)


def _path(instruction: hlo.Instruction) -> str:
    return instruction.metadata().get("op_name", "")
