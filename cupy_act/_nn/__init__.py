"""What `cupy_act.nn` is made of."""
