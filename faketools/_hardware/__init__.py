"""Describes pods, and makes devices that say what they stand for."""
