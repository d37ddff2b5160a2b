"""The module's state and operations, shared by the panels and the scripting interface."""
