"""`clserve run` as a script, which is what `ray submit` takes. It has the same arguments.

    ray submit deploy/cluster/ssh.yaml deploy/job/job.py -- MODEL INPUT OUTPUT --resize 256 --crop 224

It runs on the head, so paths are the head's.
"""

import sys

from clserve.cli.main import app

app(["run", *sys.argv[1:]], prog_name="clserve")
