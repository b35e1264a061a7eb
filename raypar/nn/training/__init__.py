"""Training on any layout: pipeline schedules, losses, gradients and the distributed optimizer.

Start with `pipeline`. It cuts a batch into `microbatches`, and `passes` runs them in the order that `schedule` gives.
An objective (`objectives`, `causal_lm`) says how the model is called and what its loss is. A language model's also gives
it its attention (`sequences`, `context_check`), and takes the place of its head (`head_probe`). `gradient_sums` adds the
gradients up over microbatches and ranks, in `buckets`, and `gradients` clips them. `optimizer` updates each replica's
`slices`, through `master_weights`.
"""
