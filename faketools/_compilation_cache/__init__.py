"""`fake_compilation_cache`: JAX's persistent cache, in a folder of the test's own."""
