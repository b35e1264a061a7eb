"""The backend for GPU tensors: NCCL, through torch or through CuPy. Operations are queued unchecked, and run later.

Start with `backend`. It queues work on a `connection`, which wraps a `communicator` (`torch_nccl` or `cupy_nccl`) and
follows each operation with a CUDA event. `connections` aborts all of them together, and `graphs` handles CUDA graphs
that hold collectives.
"""
