"""Saving, loading, exporting and moving sharded weights.

All of them work on `state`, which describes a model and its optimizer without reference to the layout. Start with
`checkpoint` for `save` and `load`: `dcp_files` has the tensors' format, `manifest` the folder's, `saver` writes and
commits, and `kept_saves` lists. `export` writes safetensors, and `reshard` moves blocks between ranks, as `catalog` plans
and in `rounds`.
"""
