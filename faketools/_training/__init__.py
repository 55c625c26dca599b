"""Checks for bugs that show only after hours of training."""
