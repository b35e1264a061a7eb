"""Cutting batches by rows, and joining them, for `@raypar.split`.

Start with `batches`. A batch is a `tree` of containers, whose leaves are `columns` with one entry for each row. Nothing
here imports a library that the program has not.
"""
