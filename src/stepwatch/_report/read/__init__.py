"""Turns logs and scrapes into the model."""
