import os
import shutil

# Triton reads this when it is first imported, which torch or transformers may do in any test.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")
