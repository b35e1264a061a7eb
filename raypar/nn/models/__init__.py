"""Sharding whole models: plans, pipeline stages, and loading from Hugging Face.

Start with `tensor_parallel`, which applies a plan. The plan is the user's (checked by `plan_check` and `own_layers`),
transformers' (`transformers_plans`) or raypar's (`families`). `stages` cuts a model for a pipeline, with `placeholders`
for the other stages' modules. `pretrained` builds a model that is already sharded, and `lora` lets PEFT work on one.
"""
