"""Follows a culprit's operand back to where it became 0, negative or huge, and advises on that place."""
