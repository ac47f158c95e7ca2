"""What the engines of exported graphs share: the directory, its self-check and the engine interface."""
