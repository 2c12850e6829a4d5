"""Sees ops, autograd nodes, modules, optimizers and collectives. Every private torch API is used in here."""
