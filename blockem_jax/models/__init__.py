"""What a latent model is, and the mixture."""
