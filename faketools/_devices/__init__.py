"""`fake_devices` and `set_n_cpu_devices`: real CPU devices, at any time."""
