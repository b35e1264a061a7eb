"""`nn.compare`: finding the first module of a sharded model that is wrong.

Start with `compare`, which runs the model once. It cuts the model into `blocks`, and a `trial` runs each of them
sharded and whole. `nans` watches for the first NaN, `drift` measures copies that differ, and `findings` makes one
answer of it all.
"""
