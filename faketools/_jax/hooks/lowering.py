"""Where JAX turns a jaxpr into an MLIR module, and a primitive into operations."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from faketools._jax.compiled.types import LoweringResult
from faketools._jax.hooks.patch import Wrapper, item_changed, wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import Jaxpr, Primitive

Lower = Callable[..., LoweringResult]
"""Takes a program's name, its jaxpr, and JAX's options by keyword."""

Rules = tuple[tuple[Primitive, Wrapper], ...]
"""Lowering rules, each with its primitive."""


class Subscriber(Protocol):
    def __call__(
        self, lower: Lower, name: str, jaxpr: Jaxpr, /, **options: Any
    ) -> LoweringResult: ...


def on_lowering(
    subscriber: Subscriber, *, runtime: bool = False
) -> AbstractContextManager[None]:
    return wrapped(Names.lower_jaxpr_to_module, subscriber, innermost=runtime)


def overriding(options: dict[str, Any], rules: Rules) -> dict[str, Any]:
    """Returns the options of a lowering in which `rules` take the place of JAX's."""
    parameters = options["lowering_parameters"]
    rules = (*(parameters.override_lowering_rules or ()), *rules)
    parameters = dataclasses.replace(parameters, override_lowering_rules=rules)
    return {**options, "lowering_parameters": parameters}


def on_rule(
    primitive: Primitive, subscriber: Wrapper, platform: str | None = None
) -> AbstractContextManager[None]:
    """Wraps the rule that lowers `primitive` for `platform`, or for any."""
    rules = private.lowering_rules
    if platform is not None:
        rules = private.platform_lowering_rules[platform]
    return item_changed(rules, primitive, functools.partial(_entry_with, subscriber))


def platforms_with_rule(primitive: Primitive) -> list[str]:
    """Returns the platforms that lower `primitive` in a way of their own."""
    tables = private.platform_lowering_rules
    return [platform for platform, rules in tables.items() if primitive in rules]


@functools.lru_cache(maxsize=32)  # Every chexified call subscribes anew.
def _entry_with(subscriber: Wrapper, entry: Any) -> object:
    return dataclasses.replace(entry, rule=functools.partial(subscriber, entry.rule))
