"""What a run writes to its folder and says on the terminal."""
