"""The coordinator's side of stateful objects: a snapshot, and the log of the calls since.

Start with `commits`, which decides when a call counts. `ledger` is the log, and says when the next snapshot is due. Each
node has a `snapshot_store`, and `snapshot_replication` copies between them. `world_record` is what a new coordinator
takes over from a dead one. The ranks' side is in `raypar.worker.state`.
"""
