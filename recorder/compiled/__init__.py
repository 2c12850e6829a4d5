"""Runs the graph of a region that Inductor compiled once more, op by op."""
