from tests.ops.harness import every_back_end, every_back_ends_ops  # noqa: F401
