"""Training: one file per recipe, `config` to set up a run, and `loop`, the only Lightning user."""
