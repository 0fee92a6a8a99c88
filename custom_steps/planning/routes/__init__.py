"""One route to a file. Each defines a `RULE`, which `planner.RULES` lists in order."""
