"""`accelerated_rprop`: Rprop in a learned basis, as the preconditioner of a secant method."""
