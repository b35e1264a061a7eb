"""All that raypar does to other libraries beyond their public interfaces.

Start with `table`, which lists every name that raypar replaces, why, and when that can stop. `installer` makes the
replacements, and refuses any that is not listed. `private_names` lists the private names that raypar reads, and checks
that they exist; the rest of raypar imports them from `torch_internals`, `ray_internals` and `transformers_internals`.
"""

from raypar.patches.installer import original, replaced, require_applied, wrap

__all__ = ["original", "replaced", "require_applied", "wrap"]
