"""The interface: `TrainingModule`, its signatures and input checks, and the manifest."""
