"""Run the example trainer as a rank on one of two nodes, each with a store of its own: job_on_nodes.py FLAGS..."""

import os
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
NODE_OF_RANK = (1, 0, 0, 1)  # where torchrun would put the first two on one node

if __name__ == "__main__":
    os.environ["MAGICACHE_DIR"] += f"-of-node-{NODE_OF_RANK[int(os.environ['RANK'])]}"
    runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
