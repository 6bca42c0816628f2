"""Shows the findings: as a document in a terminal or on a page, and as JSON."""
