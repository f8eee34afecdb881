"""The limited-memory model: Rprop in learned bases, corrected by a few secant pairs."""
