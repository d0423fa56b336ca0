"""What the commands that are more than a build compute. They use the engine, and print nothing."""
