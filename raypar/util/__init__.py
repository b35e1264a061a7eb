"""Small modules that all packages use, and that know nothing of ranks.

`messages` has the phrases that errors share, and `tracebacks` shapes them for IPython. `sources` alone decides whose code
a file is. `extras` and `paths` check what a user has installed or typed.
"""
