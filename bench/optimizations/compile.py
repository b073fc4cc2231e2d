"""torch.compile, whose fused kernels hide the operators and the bytes."""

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
    shows_operators = shows_bytes = False
    typical_preparation_s = 60

    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        """Compile the call. Its compile time is that of its first call."""
        if purpose.cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = purpose.cache
        # The compiler would advise TF32, which --dtype decides.
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
        fast = Call(cast(nn.Module, torch.compile(call.module)), call.args, call.kwargs)
        first = training_step(fast.on_copies(), purpose.case.optimizer) if purpose.train else fast.on_copies()
        start = time.perf_counter()
        first()
        purpose.synchronise()
        seconds = time.perf_counter() - start
        with torch.set_grad_enabled(purpose.train):
            plain = call.on_copies()()
            # Dropout draws other numbers once compiled, so such a model is checked without it.
            if purpose.train and not same_output(plain, call.on_copies()()):
                set_training(call.module, False)
                plain = call.on_copies()()
            require_same_output(plain, fast.on_copies()(), "compile")
        return Prepared(fast, compile_s=seconds)


OPTIMIZATION = Compile()
