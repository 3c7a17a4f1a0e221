"""Compiling, running and keeping the library's programs."""
