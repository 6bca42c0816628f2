"""The records, their labels, and the pipeline that carries them from capture to the exporters."""
