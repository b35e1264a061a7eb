"""Layouts: the arithmetic of ranks and groups. Needs no cluster, no Ray and no torch.

Start with `geometry`, which computes groups and coordinates on a `grid`. `model` is the checked `Layout` that users
hold; it reads its `fields` from strings and files through `parser`, and `advice` suggests sizes when they do not fit.
`shares` splits rows and layers unevenly, and `picture` draws a layout.
"""
