"""C twins of the methods that run for every op."""
