"""What each framework calls a module's arrays, and how it lays them out."""
