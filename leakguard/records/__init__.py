"""The data that every layer shares, and its format on disk."""
