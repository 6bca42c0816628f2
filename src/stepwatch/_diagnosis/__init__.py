"""Why requests are slow: the always-on signals, and the sampler behind `diagnose=True`.

`signals` and `diagnoser` tie the rest to a recorder. One sample goes through four stages:

1. Wake. `sampler` is the thread, and `pacing` decides when it runs.
2. Copy. `camera` takes a `snapshot` of plain values, with the help of `tasks`, `jobs`, `owners`,
   `kernel`, `frames` (which line to name), and `resources` and `blocks` (locks and pools). They
   see the app only through `internals`, which has the private names, and reads them by `atomic`.
3. Explain. `classify` is a pure function of a snapshot, as are `thread_causes`, `holders` and
   `needs`.
4. Add up. `profile` does so for a request, `stalls` for a loop, and `usage` for the process.

`loops`, `garbage`, `pauses`, `arrival` and `host` measure what needs no sampling. `libraries` has
the tables of what is known about other libraries. See docs/internals/diagnosis.md.
"""
