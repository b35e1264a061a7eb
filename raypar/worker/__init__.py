"""The worker: one Ray actor for each rank.

Start with `actor`. Its main thread runs calls in the `executor`, which come through Ray or the direct connections of
`call_server`. A second thread, `control`, follows the coordinator's commands: it describes the rank through the
`observer`, and stops a call through the `gate`. `state/` stores and restores stateful objects.
"""
