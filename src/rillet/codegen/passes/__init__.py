"""Graph to graph, for one target."""
