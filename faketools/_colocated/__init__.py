"""`fake_colocated_python`: its runtime, its checks of specs, and its hosts."""
