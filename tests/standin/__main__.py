"""`python -m tests.standin COMMAND...`: run a program on simulated GPUs. STANDIN_GPUS says how many."""

import os
import sys

from tests import loopback, standin

loopback.confine()
os.environ.update(standin.environment(int(os.environ.get("STANDIN_GPUS", standin.GPUS))))
os.execvp(sys.argv[1], sys.argv[1:])
