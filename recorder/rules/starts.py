"""Which parameters have their first range noted."""

MOST_ELEMENTS = 256  # a temperature, a spread or a gate, whose drift is a fault of its own
MOST_PARAMETERS = 256
