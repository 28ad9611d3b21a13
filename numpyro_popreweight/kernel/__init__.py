"""Weighing samples under hyper draws: the loops, their tiles and threads, and all that knows the device."""
