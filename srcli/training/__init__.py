"""Patch sampling, recipes, the training loop and run directories."""
