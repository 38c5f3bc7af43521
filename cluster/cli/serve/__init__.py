"""`seriatim serve`: its flags, and the Ray that it starts or joins."""
