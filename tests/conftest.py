import os
import shutil

# Triton reads this when it is first imported, which torch or transformers may do in any test.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")
# Tests run side by side, and torch's threads would spin while they wait for each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
