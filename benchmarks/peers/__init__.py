"""The optimizers that rpropx is measured against, and the search for their best settings."""
