"""Layers and losses that are sharded over tp, cp and ep."""
