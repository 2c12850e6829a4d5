"""Which ops made, read and wrote a value: indexed once for each step, and shared by the findings."""
