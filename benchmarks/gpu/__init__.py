"""What XLA's compiler makes of our programs for an H100. It needs no device."""
