"""Lists what jit has cached, without patching it or keeping anything alive.

JAX's caches are C++ objects that cannot be iterated. They do show the garbage collector
what they hold, so `gc.get_referents` reads them. This only explains a failure of
`assert_max_compiles`; its count does not depend on it.

A hook cannot replace it: what is wanted was compiled before the block, so the hook
would have to be on from the import of faketools. `jax_explain_cache_misses` logs only
traces, not the compilations for a new sharding or layout.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax.tree_util import PyTreeDef

from faketools._errors import UnsupportedJaxError
from faketools._jax.names import private

MOVED = (AttributeError, LookupError, TypeError, ValueError, UnsupportedJaxError)
"""What reading JAX's internals raises, in a release that has changed them."""


class Signature(Protocol):
    """How jit has split the arguments of a call."""

    static_args: Sequence[object]
    static_arg_names: Sequence[str]
    dynamic_arg_treedefs: Sequence[PyTreeDef]
    dynamic_arg_names: Sequence[str]


class Trace(NamedTuple):
    """The key under which jit keeps a traced function."""

    function: Callable[..., object]
    settings: object
    static_argnums: Sequence[int]
    signature: Signature


def compiled_lowerings() -> list[Any]:
    """Returns JAX's record of each program that it has compiled and still holds."""
    try:
        kind = private.MeshComputation
        cached = gc.get_referents(private.lowering_cache)
        return [each for each in cached if type(each) is kind and each._executable]
    except MOVED:
        return []


def traces() -> dict[int, Trace]:
    """Returns the traces by the id of their debug info, which a lowering has too."""
    found = {}
    function = settings = info = signature = previous = None
    # The cache shows each key's parts and then its value.
    for part in gc.get_referents(private.trace_cache):
        kind = type(part).__name__
        if isinstance(part, weakref.ref):
            function = part()
        elif kind == "PjitInfo":
            info, settings = part, previous
        elif kind == "ArgumentSignature":
            signature = part
        elif kind == "InferParamsCacheEntry" and part.pjit_params:
            debug_info = part.pjit_params.params["jaxpr"].debug_info
            if function is not None and info and signature:
                trace = Trace(function, settings, info.static_argnums, signature)
                found[id(debug_info)] = trace
        previous = part
    return found
