"""The compiled driver: `sample` and `resume`, from the start points to the DataTree."""
