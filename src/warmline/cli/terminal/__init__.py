"""The parts of `warmline chat`: its state, its commands, what is typed, and what is shown."""
