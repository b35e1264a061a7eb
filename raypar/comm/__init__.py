"""Process groups that outlive failures, and the transports under them.

Start with `durable`, the `ProcessGroup` that users hold. Its `router` records each operation in the `flight_recorder`,
and hands it to the backend in `cpu` or `cuda`. All transports belong to an `epoch`, which a failure ends and the
`fabric` renews. `groups` makes the groups. `records` needs no torch, so the coordinator can read it.
"""
