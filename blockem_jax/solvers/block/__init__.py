"""Block-coordinate EM."""
