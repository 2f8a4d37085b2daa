"""One file format a module. Each reader returns `Contents`, and knows nothing of models."""
