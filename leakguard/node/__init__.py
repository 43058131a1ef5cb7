"""Watches one node from outside its processes. It is told what Ray knows, and imports no Ray."""
