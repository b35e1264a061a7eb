"""The backend for GPU tensors: NCCL, through torch or through CuPy. Operations are queued unchecked, and run later."""
