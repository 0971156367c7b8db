"""The device that a run uses, and the processes that share it."""
