"""What XLA's partitioner makes of the program that real devices would get."""
