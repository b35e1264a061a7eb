"""Ray itself: finding or starting it, reserving room in it, and a rank's life as one of its processes.

Start with `placement`, which reserves a placement group as `placement_policy` decides. `embedded` starts a private Ray
on loopback. `environment`, `script` and `exit_handlers` make a rank behave as an ordinary Python process, and `probe`
looks at one that no longer answers.
"""
