"""The coordinator, the rank actors, and their place in a Ray cluster."""
