"""What a fake cannot know about an array or a program, so that assertions refuse it.

A fake calls `register` once. An assertion calls `why_unknown` before it trusts what it
reads, and so needs to know nothing about the fakes.
"""

import enum
from collections.abc import Callable


class Aspect(enum.Enum):
    """Something that an assertion reads from an array or from a program."""

    VALUES = enum.auto()
    SHARDING = enum.auto()
    LAYOUT = enum.auto()
    # Whether an array is on a CPU or on an accelerator.
    PLATFORM = enum.auto()
    # Whether the devices that should hold equal copies of an array really do.
    COPIES = enum.auto()
    # What the compiler makes of a `Lowered` or `Compiled`: collectives, memory, ...
    COMPILED = enum.auto()


Explainer = Callable[[object, Aspect], str | None]

_explainers: list[Explainer] = []


def register(explain: Explainer) -> None:
    """`explain` stays for good, since arrays and programs outlive their fake."""
    _explainers.append(explain)


def why_unknown(subject: object, aspect: Aspect) -> str | None:
    """Returns None if all is known, or else a clause that names the fake to use.

    The clause follows "cannot be checked: " in a message.
    """
    for explain in _explainers:
        if reason := explain(subject, aspect):
            return reason
    return None
