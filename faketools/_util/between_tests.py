"""What features need done around each test.

A feature enters its function here when it is imported. So the test runners import no
feature, and with it no JAX, for a suite that does not use it.
"""

from collections.abc import Callable

resets: list[Callable[[], None]] = []
"""Called before a test, to forget what earlier tests have counted."""

late_checks: list[Callable[[], None]] = []
"""Called after a test, to raise the failures that nobody has collected."""

variant_detectors: list[Callable[[object], bool]] = []
"""Called on what pytest would not collect, to ask if it is a test with variants."""
