"""Cases kept out of tuning. Do not read them while working on the detector."""
