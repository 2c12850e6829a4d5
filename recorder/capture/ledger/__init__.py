"""The rows of the running step, and the values, sites and nodes that they refer to."""
