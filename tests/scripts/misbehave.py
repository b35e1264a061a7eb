import os
import sys
import time

import raypar

if sys.argv[1] == "misfit":
    try:
        raypar.init("tp=3")
    except raypar.LayoutError as error:
        os.write(1, f"{error}\n".encode())
elif raypar.init("tp=2").rank == int(sys.argv[1]):
    raise RuntimeError("the true cause")
else:
    time.sleep(600)
