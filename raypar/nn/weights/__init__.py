"""Saving, loading, exporting and moving sharded weights."""
