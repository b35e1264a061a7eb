"""Pipeline schedules, losses and gradients."""
