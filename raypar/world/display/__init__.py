"""What a person sees of a world.

`echo` shows the ranks' output, and `console` is the debugger's prompt. `progress` follows a launch, `picture` draws a
world and its stats, and `timeline` writes a trace for Perfetto.
"""
