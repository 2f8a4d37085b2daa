"""Conversations: reading them, tokenizing them with a chat template, and packing them."""
