"""The account of a dry run: which pod a name means, and what its memory would hold.

A device holds the arrays that are alive, plus what the running program needs by the
compiler's plan. Fragmentation, speed and the runtime's own buffers are not modelled.
`_jax/patches/pod` is the part that takes over from JAX's runtime.
"""
