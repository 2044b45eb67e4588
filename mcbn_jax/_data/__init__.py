"""The one door for what users pass."""
