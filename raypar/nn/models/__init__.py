"""Sharding whole models: plans, pipeline stages, and loading from Hugging Face.

Start with `tensor_parallel`, which applies a plan. The plan is the user's (checked by `plan_check` and `own_layers`), or
comes from `plans`: transformers' own (`transformers_plans`), or one that `derived_plan` works out on the `trial_model`.
`stages` cuts a model for a pipeline by its `outline`, with `placeholders` for the other stages' modules, and `stage_pass`
runs one part. `pretrained` builds a model that is already sharded, and `lora` lets PEFT work on one.
"""
