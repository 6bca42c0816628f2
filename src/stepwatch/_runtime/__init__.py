"""What Stepwatch does to the interpreter: its threads, and its hooks for fork, exit and the GC."""
