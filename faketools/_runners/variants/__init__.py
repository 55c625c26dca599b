"""One test in several variants, such as with and without jit."""
