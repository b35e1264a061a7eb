"""Generating tokens."""
