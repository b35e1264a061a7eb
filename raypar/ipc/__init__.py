"""What processes share or wait on, below anything that knows of ranks.

`sockets` and `segments` (shared memory) carry bytes, and `doorbells` wakes a process through that memory. `busy_wait`
decides when to wait awake, and `polling` is for waits that nothing signals. Only `tensors` needs torch. Start with
`sockets`.
"""
