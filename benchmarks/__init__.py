"""Benchmarks beside other libraries. Run them with `make bench`."""
