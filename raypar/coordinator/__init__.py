"""The coordinator: one Ray actor for each world, without torch.

Start with `actor`, which lists all that callers and workers ask of it. `lifecycle/` starts and replaces worker groups,
with processes from the `pool`. Each group has a `supervisor`, which gives out the lease, asks `diagnosis/` what has
gone wrong with a call, and stops it through `abort`. `state/` keeps the log and the snapshots of stateful objects.
"""
