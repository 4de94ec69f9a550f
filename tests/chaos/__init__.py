"""Mixed clients that are killed, stopped, interrupted and forked, checked against a model."""
