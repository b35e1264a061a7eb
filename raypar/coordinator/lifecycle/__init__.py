"""Starting a world, and replacing its worker group after a death, a restart or a resize.

Start with `transitions`, which holds the state of the world and changes it. `moves` takes the stateful objects to another
layout, and `smaller_layouts` chooses the layout that a world shrinks to.
"""
