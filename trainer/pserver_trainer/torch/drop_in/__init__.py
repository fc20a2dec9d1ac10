"""Makes a table behave as a parameter of the model, so that other people's training code reaches it."""
