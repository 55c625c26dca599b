"""`fake_precision`: which products an accelerator rounds, and how."""
