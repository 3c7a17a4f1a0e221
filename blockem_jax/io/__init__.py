"""Saving, loading and checkpoints."""
