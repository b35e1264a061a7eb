"""Process groups and what carries their traffic. `records` needs no torch, so the coordinator can read it."""
