"""Arithmetic that every room shares: weights, random streams and supports."""
