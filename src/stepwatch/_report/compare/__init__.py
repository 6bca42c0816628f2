"""Pure functions that compare traffic with other traffic, or with a limit."""
