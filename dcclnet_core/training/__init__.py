"""The trainer, the optimization step and the losses."""
