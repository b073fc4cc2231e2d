"""The sentences with which reports explain their terms and their method. docs/method.md has the details."""

from enum import StrEnum


class Term(StrEnum):
    """The meaning of each term that a report may use."""

    MACS = "Macs are multiply-accumulates, a network's arithmetic; a GMAC is 10⁹."
    BASELINE = "The default baseline is the same network with no mixing of frames."
    LATENCY = "Latency is the median time of one call."
    INTERVAL = "Brackets and ± are 95% intervals."
    ORDER = (
        "A model sees order, or is sensitive, if shuffling the frames changes its answer. An invariant one does not, "
        "and a reversal-blind one cannot tell a clip from its reversal."
    )
    CAUSAL = "A causal model's steps never look past their own part of the clip."
    FIELD = (
        "The receptive field is the span of input frames that one step depends on, at the last layer that has steps "
        "in time."
    )
    DATA_MOVEMENT = "Data movement is the copying and rearranging of tensors, which takes time and has no macs."
    CEILING = "The ceiling is the most macs a second that this machine reached in a matrix product."
    VIEW = "A view is one crop of one clip of a video. Papers average several, and write them as clips × crops."
    T_AND_N = "T is the frames in a clip, and N the 16 × 16 patches in a frame."
    PARETO_FRONT = "The Pareto front holds the rows that no other beats in both accuracy and cost."
    ROUND = "A round is a set of cases that were timed in alternation."
    ELEMENTWISE = (
        "Elementwise operations are the arithmetic outside convolutions and matrix products. They are shown, in "
        "billions, where they are over 5% of the macs."
    )
    SLOW_KERNEL = "torch runs some small convolutions on a slow kernel of its own, which overstates a model's cost."
    LOWER_BOUND = "A figure with ≥ leaves out work that could not be counted."
    P99 = "p99 is the time within which 99% of the frames are answered."


class Method(StrEnum):
    """How each kind of figure is found, in one paragraph."""

    COUNTS = (
        "Macs are those of convolutions and matrix products, recurrent and attention ones included, for the whole "
        "batch and one view. They are counted exactly, at torch's dispatcher. FLOPs are twice that, though what "
        "papers print as FLOPs is nearly always macs."
    )
    LATENCY = (
        "Latency is the median call after warm-up, in eval mode without gradients, with the device synchronised, on a "
        "synthetic clip with motion or on the --video. The cases take turns, and are built anew in several fresh "
        "processes. Intervals are 95% Student's t over those processes. Between runs, milliseconds drift with the "
        "machine by more than their intervals, so compare ratios."
    )
    RATIOS = (
        "Added time comes from a case's time over its baseline's. The two are compared at nearly the same moments, so "
        "that the machine's drift cancels. Each pair of processes gives one ratio, and the interval is over the "
        "pairs."
    )
    EMPTY_BLOCK = (
        "A user's block is not charged for being inserted. Its backbone is also timed with an empty block in the same "
        "place and layout, and what that adds is taken off the block's time."
    )
    ROW_TIME = (
        "A row's time is its baseline's median multiplied by its ratio, so the columns agree. The row's own median "
        "would also hold the drift of the moments at which it ran."
    )
    DEVICE_TIME = (
        "Device time is the time in which any kernel ran on the GPU during a call. It comes from torch's profiler, in "
        "three further calls of each process, as does the time of the kernels that only move data."
    )
    RARE_COSTS = (
        "Where some calls are slow in every process, as with housekeeping in every fifth, the mean call stands beside "
        "the median, and clips a second follow the mean."
    )
    SLICES = (
        "The processes alternated in slices of 15 ms: each was stopped in mid-call for the next to go on, and its "
        "clock stood still meanwhile. So all calls met the same changes in the machine's speed. Refilling the caches "
        "adds a few percent to every time, which mostly cancels in a ratio."
    )
    DATA_MOVEMENT = (
        "Bytes moved are those read and written by operators that only move data: copies, casts, concatenation, "
        "rolls, padding, fills and gathers. They are counted at operators, not read from hardware counters, so a copy "
        "inside a convolution is not among them. Their time comes from two extra calls with a clock around each such "
        "operator, of which the faster counts."
    )
    CEILING = (
        "The share of the ceiling is the model's macs a second over those of the fastest square matrix product, timed "
        "in the same round. It is left out past 100%, as when a kernel skips the taps on padding that macs count."
    )
    MEMORY = (
        "Peak memory covers weights, input and activations. It is the most that torch has allocated at once, kernels' "
        "scratch included, or on MPS what the driver holds. The resident peak is the process's own, above its idle "
        "level. MB are 10⁶ bytes."
    )
    PROBING = (
        "Order, causality and receptive field are found by running the network in float64 on small frames, with its "
        "weights drawn afresh. Order compares the outputs for several permutations of the frames. The field comes "
        "from changing one frame at a time, on a clip that is lengthened until the field fits, where the model allows "
        "that."
    )
    OPTICAL_FLOW = (
        "Optical flow between the sampled frames is timed apart from the network. farneback and dis are OpenCV's "
        "estimators on the CPU, which have no macs. raft is torchvision's large RAFT with 12 updates and random "
        "weights, whose macs are counted apart. The papers used other estimators, such as TV-L1, at other costs. Flow "
        "is timed once in each process, after the network's threads have stopped spinning. DIS runs at its medium "
        "preset."
    )
    OTHER_RUNTIMES = (
        "For another runtime a model is exported once, to ONNX with fixed shapes. Before it is timed, its float32 "
        "output must match plain torch's on another clip, and on that clip reversed. Parameters and macs are the "
        "torch model's, or for an ONNX file those of its graph. Peak memory is then the resident peak, with the "
        "runtime's own. An int8 model comes from the runtime's own static quantiser."
    )
    TRAINING = (
        "A training step is the forward pass, the backward pass of the outputs' mean square, and SGD with momentum or "
        "AdamW. Its macs are those of both passes, which is about three forward passes. The optimiser has none, and "
        "the scores that fused attention recomputes are not counted."
    )
    COMPILING = "Compile time is the first call, with an empty compiler cache. It is no part of the latency."
    ESTIMATES = (
        "An estimate comes from running the model on shapes alone, with the operators that torch chooses on CUDA. "
        "Memory is the peak of those allocations. A case fits if that peak, room for cuDNN's scratch space, a fifth "
        "more for the allocator's gaps, and 1 GB for CUDA itself stay within the GPU's memory. Time is a range, from "
        "each kernel's arithmetic and bytes and the GPU's data sheet, or from launching the kernels if that takes "
        "longer. A ~ marks every estimate."
    )
