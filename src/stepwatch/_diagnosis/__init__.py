"""Why requests are slow: the always-on signals, and the sampler behind `diagnose=True`.

`signals.py` and `diagnoser.py` tie the rest to a recorder. See docs/internals/diagnosis.md.
"""
