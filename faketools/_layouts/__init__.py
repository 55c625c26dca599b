"""`fake_layouts`, and what lets code that names layouts run on a CPU."""
