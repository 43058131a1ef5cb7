"""Find, name and fix memory leaks in long Ray Tune and RLlib runs."""
