"""Cutting batches by rows, and joining them. Nothing here imports a library that the program has not."""
