"""The parts of `debug_inf_nan`, which prints as it runs and writes no trace."""
