"""How messages travel between a caller and the workers.

Start with `codec`, which pickles values so that only tensors' own bytes travel; `functions` pickles code once. `wire_format`
packs a task or a reply for a direct `connection`, with large payloads in the `segment_pool`'s shared memory. `actors`
makes typed calls to Ray actors.
"""
