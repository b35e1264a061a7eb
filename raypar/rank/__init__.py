"""The context inside one process. `state` and `marks` need no torch."""
