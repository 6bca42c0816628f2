"""Measures requests, steps and waits. Knows no exporter."""
