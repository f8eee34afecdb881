"""The seven published rules."""
