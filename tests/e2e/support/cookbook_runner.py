"""Runs modules as `python -m` does, each in a child process, but imports the cookbook only once, which takes seconds.

Each line of input is a JSON object: the `command` (a module and its arguments), a file for its `output`, and further
`env` variables. The reply is a line with the child's process id, and then one with its exit status.
"""

import gc
import json
import os
import runpy
import sys

import datasets  # noqa: F401
import tinker_cookbook.rl.train
import tinker_cookbook.supervised.train  # noqa: F401
from transformers import AutoTokenizer  # noqa: F401


def fork_for_each_request():
    """Returns only in a child, with that child's request."""
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


gc.freeze()  # or each child's garbage collector would search all that has been imported
request = fork_for_each_request()
output = os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(output, 1)
os.dup2(output, 2)
os.environ.update(request["env"])
sys.argv = request["command"]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
