"""Multi-head latent attention over the paged cache."""
