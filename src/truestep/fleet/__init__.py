"""Many servers behind one address or client. It reaches them over HTTP only."""
