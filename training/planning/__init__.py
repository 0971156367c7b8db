"""From the keys that the user set to a resolved config that fits the data, the time and the memory."""
