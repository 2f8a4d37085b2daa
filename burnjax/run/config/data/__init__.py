"""The kinds of `[data]` table: how each is read for training, and for a trained model."""
