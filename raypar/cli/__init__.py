"""The `raypar` command."""
