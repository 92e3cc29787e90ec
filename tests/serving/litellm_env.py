"""Make an environment for LiteLLM's proxy on top of the current one: `python litellm_env.py FOLDER`.

`litellm[proxy]` pins older releases of packages that the rest of the tests need, so it is kept apart.
Point LITELLM_PYTHON at FOLDER/bin/python.
"""

import site
import subprocess
import sys
import venv
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "parent.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    pip = [folder / "bin" / "python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", "--no-warn-conflicts", "litellm[proxy]"], check=True)
