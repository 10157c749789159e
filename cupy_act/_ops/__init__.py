"""What users call: the op objects, their options and their results."""
