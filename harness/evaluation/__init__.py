"""Score an adapter on labelled rows, and say exactly what was scored."""
