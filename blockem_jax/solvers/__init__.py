"""Solvers, which propose the next model."""
