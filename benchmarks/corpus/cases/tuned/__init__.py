"""Cases that the detector may be tuned on."""
