"""The op interface and its back ends."""
