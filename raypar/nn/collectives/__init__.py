"""The communication that parallel layers are made of.

Start with `mappings`: collectives that autograd sees through, as Megatron's are. `host` sends sizes and other small
numbers without waiting for a GPU, and `pipeline_p2p` passes activations between stages. Python values travel as
`plain_data`, which runs no code when it is read.
"""
