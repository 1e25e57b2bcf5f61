"""Updating a finished training run with new logs."""
