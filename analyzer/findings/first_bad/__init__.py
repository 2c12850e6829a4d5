"""Finds the op that made the harmful inf or nan: `first_bad(run, above=None) -> FirstBad`."""
