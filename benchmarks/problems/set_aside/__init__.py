"""Problems that were set aside before tuning. Do not read or run them while changing a default."""

from problems.set_aside import fits, networks, physics  # noqa: F401
