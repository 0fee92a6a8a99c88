"""The public proposals, by which users select a kernel and its settings."""
