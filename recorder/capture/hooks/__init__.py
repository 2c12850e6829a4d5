"""What sees ops, autograd nodes, compiled regions and collectives."""
