"""Tables as people save them: from a file and formulas to a clean data frame."""
