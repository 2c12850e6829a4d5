"""Whether a step is bad, whether the ranks agree, and what `on_bad` says."""
