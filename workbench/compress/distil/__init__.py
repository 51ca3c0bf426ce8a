"""Retraining a network while it is pruned, with its dense self as the teacher."""
