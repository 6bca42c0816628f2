"""Pure functions that judge one model's traffic. They return data, and no sentences."""
