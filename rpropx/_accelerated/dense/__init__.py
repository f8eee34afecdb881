"""The dense model: sign steps, and then self-scaled BFGS steps in a trust region."""
