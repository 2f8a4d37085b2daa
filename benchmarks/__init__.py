"""Timings of whole training steps beside a peer. Run them on a quiet machine."""
