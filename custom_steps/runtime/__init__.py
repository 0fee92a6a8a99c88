"""What every compiled transition uses: the chain state, the accept rule and the loop."""
