"""Images: reading them, their place in a prompt, and encoding them, here or on workers."""
