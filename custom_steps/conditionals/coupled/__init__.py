"""The Gaussian conditional of coupled latent variables, given a few hyperparameters."""
