"""The caller's side: `launch`, the `World`, and the handles and futures that it gives out.

Start with `world`. All worlds and handles on the same ranks share one `session`, which talks to the coordinator through
`coordinator_client`. `dispatch/` takes a call to the ranks and back, and `display/` shows output, progress and
pictures.
"""
