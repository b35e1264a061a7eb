"""The state of a rank's stateful objects: noticing that it changes, storing it, and bringing it back."""
