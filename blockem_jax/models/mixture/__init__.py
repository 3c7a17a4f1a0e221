"""The finite mixture."""
