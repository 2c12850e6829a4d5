"""For every parameter and named tensor: did a gradient reach it, did it move, and if not, why."""
