"""From running frames to the user's lines, variables and modules."""
