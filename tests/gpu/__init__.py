"""The NCCL path. With a GPU these tests use it, and ranks share it if they must. With none they use `tests.standin`."""
