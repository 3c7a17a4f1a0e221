"""The gate, the stop rule, the loops, starts and restarts."""
