"""`debug_inf_nan`, which prints as the program runs."""
