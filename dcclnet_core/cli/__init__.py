"""Argument parsing, console output and exit statuses that the command modules share."""
