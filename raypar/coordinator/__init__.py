"""The actor that starts a world's workers, gives out leases, and finds the root cause of a failure. It has no torch."""
