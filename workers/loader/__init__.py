"""Reading a checkpoint's weights."""
