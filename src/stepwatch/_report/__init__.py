"""`stepwatch report` and `stepwatch compare`."""
