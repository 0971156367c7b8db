"""The ops, a topic to a file. Each kernel stands above the method that launches it."""
