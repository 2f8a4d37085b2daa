"""A run's config: its schema, and what each of its tables builds."""
