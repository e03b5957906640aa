"""Implementations of a network's forward pass for each device and precision."""
