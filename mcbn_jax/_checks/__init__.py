"""Reading what users pass in, and refusing it with a cause and a remedy."""
