"""`python -m resumer.supervisor TICKET RUN`: the process that a scheduler starts for a run."""

import sys
from pathlib import Path

from resumer.errors import ResumerError
from resumer.rundir.layout import RunDir
from resumer.supervisor import lead

try:
    sys.exit(lead.main(sys.argv[1], RunDir(Path(sys.argv[2]))))
except (ResumerError, OSError) as error:
    sys.exit(f"resumer: the lead cannot go on: {error}")
