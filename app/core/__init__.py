"""What every feature stands on: settings, stores, and the one pass."""
