"""All that passes between callers, the coordinator and workers: typed messages, and a launch's options."""
