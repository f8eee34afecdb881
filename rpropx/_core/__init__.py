"""What every rule stands on: the sign rule, leaves, bounds and checks."""
