from __future__ import annotations

from magicache.cli import main

if __name__ == "__main__":
    main(prog_name="magicache")
