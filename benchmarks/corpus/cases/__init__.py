"""One file a case. `benchmarks.corpus.split` decides which folder each one is in."""
