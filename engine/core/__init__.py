"""Scheduling and the block pool. Free of torch and of any clock, so simulations run it as is."""
