"""Changes that let an assertion watch, or stand inside, what JAX does."""
