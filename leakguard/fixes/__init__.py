"""What leakguard can safely put right."""
