"""Starting and supervising ranks."""
