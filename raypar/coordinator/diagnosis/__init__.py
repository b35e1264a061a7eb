"""What has gone wrong with a running call, and on which rank.

`monitor` watches the call, and asks the ranks where they are. `mismatches` compares their flight recorders, and
`wait_graph` finds the ranks that wait for one another in a circle. When several ranks fail, `root_causes` picks the one
whose error is to be shown.
"""
