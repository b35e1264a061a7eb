"""Sharding whole models: plans, pipeline stages, and loading from Hugging Face."""
