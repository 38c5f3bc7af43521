"""The plain back end that the others are tested against."""
