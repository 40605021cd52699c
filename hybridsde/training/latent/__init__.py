"""What `model=latent` adds to training: a start in closed form, and scores through the decoder."""
