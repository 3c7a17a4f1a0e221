"""Moves between optima: split a few components, and drop as many of the least useful."""
