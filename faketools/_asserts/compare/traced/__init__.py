"""Value assertions inside compiled code, and `chexify`."""
