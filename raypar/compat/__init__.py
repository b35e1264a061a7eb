"""Other projects' interfaces, as views of the layout and the current rank, so that code written for them runs unchanged.

Each file stands for one interface, and says which. `parallel_state` is the one that most code needs, and `megatron`
sets up the real Megatron-Core.
"""
