"""The files of a saved model, and the migration of older formats."""
