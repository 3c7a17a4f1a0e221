"""Component densities, with their statistics and M-steps."""
