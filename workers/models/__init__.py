"""Model families, as descriptions over shared layers."""
