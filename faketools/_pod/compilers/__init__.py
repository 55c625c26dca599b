"""The compilers of a dry run: libtpu, the CUDA plugin, or the CPU's in their place."""
