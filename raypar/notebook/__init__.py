"""`%load_ext raypar`: magics that make a world's ranks feel like one kernel."""
