"""The values that every source becomes."""
