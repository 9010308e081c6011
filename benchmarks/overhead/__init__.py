"""What normprobe and its peers add to a training step. docs/speed.md has the method and table."""
