"""The English for the model and the findings."""
