"""One process as a rank, with or without Ray.

Start with `context`, which has the `Rank` that `raypar.current()` returns; `state` holds the current one. `standalone`
is `raypar.init`, for torchrun, MPI and Slurm, and `marks` has the decorators such as `split` and `stateful`. After a
failed call, `ddp_reset` resets DDP and FSDP, and `torn` guards half-updated weights. `state` and `marks` need no torch.
"""
