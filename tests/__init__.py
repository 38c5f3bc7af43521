import os

os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports triton, as transformers may.
