"""How messages travel: connections, framing, and the pickling of values and functions."""
