"""Makes loops and branches keep the types that they have when jit is on.

JAX hands Python numbers through as they are. Then `i.astype(...)` raises on a loop's
index, and `~(i == 0)` is -1 or -2 where it should be a boolean. And it lets
the carry of a loop change its type, which it refuses to compile.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
from jax.core import ShapedArray
from jax.tree_util import PyTreeDef

from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names
from faketools._util.shared_patch import SharedPatch

_Function = Callable[..., object]
_Types = tuple[list[object], PyTreeDef]

BRANCH_RUNNER: SharedPatch[Callable[[jax.Array, Callable[[], object]], object]] = (
    SharedPatch(lambda _: contextlib.nullcontext())
)
"""If set, it gets the predicate or index of each branch, and a function to run that."""


@contextlib.contextmanager
def loop_types_kept() -> Iterator[None]:
    with (
        wrapped(Names.cond, functools.partial(_branch, 3)),
        wrapped(Names.switch, functools.partial(_branch, 2)),
        wrapped(Names.scan, _scan),
        wrapped(Names.scan_of_fori_loop, _scan),  # As `fori_loop` finds it.
        wrapped(Names.while_loop, _while_loop),
        wrapped(Names.while_of_fori_loop, _while_loop),
    ):
        yield


def _as_arrays(tree: object) -> object:
    def convert(leaf: object) -> object:
        is_number = type(leaf) in (bool, int, float, complex)
        return jax.numpy.asarray(leaf) if is_number else leaf

    return jax.tree.map(convert, tree)


def _branch(
    first_operand: int, original: _Function, *args: object, **kwargs: object
) -> object:
    if not jax.config.jax_disable_jit:
        return original(*args, **kwargs)
    operands = map(_as_arrays, args[first_operand:])
    run = functools.partial(original, *args[:first_operand], *operands, **kwargs)
    runner = BRANCH_RUNNER.current()
    selector = args[0] if args else kwargs.get("pred", kwargs.get("index"))
    if runner and isinstance(selector, jax.Array):
        return _as_arrays(runner(selector, run))
    return _as_arrays(run())


def _scan(
    original: _Function, /, f: _Function, init: object, *args: object, **kwargs: object
) -> object:
    if not jax.config.jax_disable_jit:
        return original(f, init, *args, **kwargs)

    def turn(carry: object, row: object) -> object:
        before = _types(carry)  # The body may change a container in place.
        result = _as_arrays(f(carry, row))
        if isinstance(result, tuple | list) and len(result) == 2:
            _check_carry("scan", before, _types(result[0]))
        return result

    return original(turn, _as_arrays(init), *args, **kwargs)


def _while_loop(
    original: _Function, /, cond_fun: _Function, body_fun: _Function, init_val: object
) -> object:
    if not (jax.config.jax_disable_jit and callable(body_fun)):
        return original(cond_fun, body_fun, init_val)

    def turn(carry: object) -> object:
        before, result = _types(carry), body_fun(carry)
        _check_carry("while_loop", before, _types(result))
        return result

    return original(cond_fun, turn, init_val)


def _types(carry: object) -> _Types:
    leaves, structure = jax.tree.flatten(carry)
    return list(map(jax.typeof, leaves)), structure


def _check_carry(loop: str, before: _Types, after: _Types) -> None:
    (old_types, structure), (new_types, new_structure) = before, after
    if structure != new_structure:
        raise _changed(loop, "", structure, new_structure)
    for i, (old, new) in enumerate(zip(old_types, new_types, strict=True)):
        if not (isinstance(old, ShapedArray) and isinstance(new, ShapedArray)):
            continue
        # JAX promotes a weakly typed carry, such as a Python number, to fit.
        if old.shape != new.shape or (old.dtype != new.dtype and not old.weak_type):
            numbered = structure.unflatten(range(len(old_types)))
            path = jax.tree_util.keystr(jax.tree.leaves_with_path(numbered)[i][0])
            raise _changed(loop, path, old.str_short(True), new.str_short(True))


def _changed(loop: str, path: str, old: object, new: object) -> TypeError:
    return TypeError(
        f"{loop}: the body takes carry{path} as {old} and returns it as {new}. Carry "
        "input and carry output must have equal types, or JAX cannot compile the loop."
    )
