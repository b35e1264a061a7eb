"""The coordinator, the rank actors, and their place in a Ray cluster."""

from raypar.private import require_private_names

require_private_names("ray")  # Here, since several modules of this package import those names.
