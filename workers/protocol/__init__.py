"""The data that crosses between an engine and its workers. It needs no torch."""
