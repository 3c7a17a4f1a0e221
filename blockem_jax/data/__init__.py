"""Checked rows, and the one fold over them."""
