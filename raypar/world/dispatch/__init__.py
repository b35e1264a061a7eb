"""A call's way to the ranks and back: its order, its tasks, its channel and its result."""
