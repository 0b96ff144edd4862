"""`optimum-cli`, with the two functions that it needs and that torch 2.16 no longer exports."""

import torch
from torch.jit import _script, _trace

if __name__ == "__main__":
    vars(torch.jit).update(trace=_trace.trace, script=_script.script)

    from optimum.commands.optimum_cli import main

    main()
