"""In this process `tensorrt_llm` is the stand-in. The real package runs in child processes only."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("stand_in")))
