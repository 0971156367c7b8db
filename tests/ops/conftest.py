from tests.ops.harness import every_back_end, every_back_ends_ops, fused_and_composed, guarded_buffers  # noqa: F401
