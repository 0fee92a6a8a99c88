"""Which terms of a density read which elements, proved from its graph, and what follows."""
