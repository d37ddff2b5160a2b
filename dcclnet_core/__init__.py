"""The DCCLNet engine. The jobs, as Python functions, are in `dcclnet_core.api`."""

__version__ = "0.5.0"
