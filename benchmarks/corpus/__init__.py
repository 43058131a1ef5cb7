"""Runnable leaks and healthy twins, with model-labelled truths, and the code that scores them."""
