"""`minimize`: the whole training loop, compiled."""
