"""All that passes between callers, the coordinator and workers: typed messages, and a launch's options.

Each module is one conversation. Start with `calls` (a caller and the workers), and then `leases` (a caller and the
coordinator) and `commands` (the coordinator and the workers). `startup` and `state` have the messages of a launch and
of snapshots.
"""
