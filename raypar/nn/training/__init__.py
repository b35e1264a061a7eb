"""Training on any layout: pipeline schedules, losses, gradients and the distributed optimizer.

Start with `pipeline`. It cuts a batch into `microbatches`, and `passes` runs them in the order that `schedule` gives.
An objective (`objectives`, `causal_lm`) says how the model is called and what its loss is. `gradients` reduces and
clips; `optimizer` shares its state over the replicas, with `master_weights`.
"""
