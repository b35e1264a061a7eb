"""The caller's side: the order of calls, their dispatch, and handles."""
