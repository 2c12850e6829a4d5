"""What is kept of an op that made an inf or a nan."""
