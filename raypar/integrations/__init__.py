"""Other libraries' training loops, on any layout. Import the module for the one that you use.

`transformers` has `Trainer` and `TrainerMixin`, `trl` has TRL's two main trainers with that mixin, and `lightning` has
`Strategy`. A Trainer runs as if it were one process: start with `whole_batch`, which makes its model's calls parallel.
"""
