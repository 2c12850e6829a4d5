"""Follows each inf and nan from its birth to where the program meets it."""
