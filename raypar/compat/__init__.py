"""Interfaces that existing Megatron-style code is written against, as views of the layout and the current rank."""
