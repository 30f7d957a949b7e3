"""The latent mixture of MXFP4 experts."""
