"""The server, in four layers from top to bottom: net, storage, core and tables."""
