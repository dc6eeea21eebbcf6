"""`attach`: the hooks that follow any model and loop. What is particular to a framework is in `frameworks`."""
