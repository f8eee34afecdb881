"""Helpers that wrap an optimizer or a loss."""
