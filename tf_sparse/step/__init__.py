"""A training step: lookup.py takes ids to rows, and update.py takes gradients back to the rows."""
