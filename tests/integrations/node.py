import json
import subprocess
from pathlib import Path


def run_node_script(file_name, argument):
    """Run a script of this directory with `argument` as JSON, and return the JSON that it prints."""
    command = ["node", Path(__file__).with_name(file_name), json.dumps(argument)]
    return json.loads(subprocess.check_output(command, timeout=120))
