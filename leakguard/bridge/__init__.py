"""What the Ray adapters share."""
