"""torch.compile, whose fused kernels make it impossible to time single operators or to count their bytes."""

import os
import time
import warnings
from typing import cast

import torch
from torch import nn

from framecost.bench.optimizations import Optimization, Prepared, Purpose
from framecost.bench.workload.call import Call, training_step
from framecost.bench.workload.outputs import require_same_output, same_output
from framecost.models.modes import set_training


class Compile(Optimization):
    # Layers and operators cannot be timed one by one, and the bytes moved cannot be counted from the model's shapes.
    shows_operators = False
    shows_bytes = False
    # The seconds that compiling usually takes. --dry-run uses this to estimate the length of a run.
    typical_preparation_s = 60

    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        """Compile the call. torch compiles on first use, so the compile time is that of the first run.

        `purpose` holds the case and its circumstances. The result holds the call to time, and the seconds of compiling.
        """
        # `purpose.cache` is a folder through which a case's later processes reuse the compiled code.
        if purpose.cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = purpose.cache
        # The compiler warns that TF32 would be faster, but the user chooses that with --dtype.
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
        compiled = Call(cast(nn.Module, torch.compile(call.module)), call.args, call.kwargs)
        # `on_copies` gives the same call on copies of its inputs, which the model may change. `purpose.train` says that
        # a training step is timed.
        first_call = (
            training_step(compiled.on_copies(), purpose.case.optimizer) if purpose.train else compiled.on_copies()
        )
        start = time.perf_counter()
        first_call()
        # This waits until the device has finished its work.
        purpose.synchronise()
        seconds = time.perf_counter() - start
        with torch.set_grad_enabled(purpose.train):
            plain_output = call.on_copies()()
            # If two plain calls differ, the model draws random numbers, as dropout does. Compiled code draws other
            # numbers, so such a model is checked in eval mode.
            if purpose.train and not same_output(plain_output, call.on_copies()()):
                set_training(call.module, training=False)
                plain_output = call.on_copies()()
            require_same_output(plain_output, compiled.on_copies()(), name="compile")
        return Prepared(compiled, compile_s=seconds)


# The harness finds this file's optimization under this name.
OPTIMIZATION = Compile()
