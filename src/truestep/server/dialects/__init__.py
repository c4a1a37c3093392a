"""The routes that run the model. Each file translates one kind of client to the engine, and back."""
