"""Public helpers that are no part of testing: dataclasses, types, replication."""
