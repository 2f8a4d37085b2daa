"""Plumbing that the packages share: files, argument checks, logging and threads."""
