"""Where a rank computes: its kernels, and how data and work get there."""
