"""What users call: `compile` and `install`, and the objects that those put in a target's place."""
