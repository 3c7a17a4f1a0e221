"""Gaussians with full, diagonal and spherical covariance."""
