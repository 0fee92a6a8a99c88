"""The Gaussian conditional of group effects: sparsity, Newton fit and per-chain cache."""
