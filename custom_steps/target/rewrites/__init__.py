"""Graph rewrites that make the log density faster or more accurate."""
