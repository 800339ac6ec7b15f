"""Loading and saving models while their weights stay on disk."""
