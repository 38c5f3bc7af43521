"""Settings, and how they meet a checkpoint's own files."""
