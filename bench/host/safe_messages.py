"""Recognise the error messages that cannot hold a secret, so that records may store them.

People share their records, and an exception from a model's code may repeat a password or a token. So records leave out
such a message unless it is known to be safe.
"""

import re

# torch's errors about shapes and types. A message counts as one of these if only its numbers and types differ.
_EXAMPLES = (
    "mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)",
    "a and b must have same reduction dim, but got [2, 3] X [4, 5].",
    "Expected size for first two dimensions of batch2 tensor to be: [2, 3] but got: [2, 4].",
    "The size of tensor a (3) must match the size of tensor b (4) at non-singleton dimension 1",
    "The expanded size of the tensor (4) must match the existing size (3) at non-singleton dimension 1. "
    "Target sizes: [2, 4]. Tensor sizes: [2, 3]",
    "shape '[-1, 4]' is invalid for input of size 6",
    "view size is not compatible with input tensor's size and stride (at least one dimension spans across two "
    "contiguous subspaces). Use .reshape(...) instead.",
    "permute(sparse_coo): number of dimensions in the tensor input does not match the length of the desired ordering "
    "of dimensions i.e. input.dim() = 2 is not equal to len(dims) = 3",
    "Sizes of tensors must match except in dimension 0. Expected size 3 but got size 4 for tensor number 1 in the list",
    "stack expects each tensor to be equal size, but got [2, 3] at entry 0 and [3, 4] at entry 1",
    "Dimension out of range (expected to be in range of [-1, 0], but got 3)",
    "index 4 is out of bounds for dimension 0 with size 2",
    "Given groups=1, weight of size [4, 3, 1], expected input[1, 2, 3] to have 3 channels, but got 2 channels instead",
    "Expected 3D (unbatched) or 4D (batched) input to conv2d, but got input of size: [1, 2, 3, 3, 3]",
    "Calculated padded input size per channel: (3 x 3). Kernel size: (5 x 5). "
    "Kernel size can't be greater than actual input size",
    "Given input size: (1x2x2). Calculated output size: (1x0x0). Output size is too small",
    "input image (T: 2 H: 2 W: 2) smaller than kernel size (kT: 4 kH: 4 kW: 4)",
    "Given normalized_shape=[4], expected input with shape [*, 4], but got input of size[2, 3]",
    "expected 5D input (got 2D input)",
    "running_mean should contain 3 elements not 4",
    "Expected more than 1 value per channel when training, got input size torch.Size([1, 3])",
    "input.size(-1) must be equal to input_size. Expected 3, got 4",
    "expected m1 and m2 to have the same dtype, but got: float != double",
    "mat1 and mat2 must have the same dtype, but got Double and Float",
    "Input type (double) and bias type (float) should be the same",
)
# The words that may differ: the x of a shape such as 2x3, and the names of types, with the c of c10::Half, which is
# torch's C++ name for float16.
_VARYING_WORD = re.compile(r"x|c|b?float|half|double|long|int|bool", re.IGNORECASE)
_MISSING_MODULE = re.compile(r"No module named '[\w.]+'")


def _words(message: str) -> tuple[str, ...]:
    """A message's words, without its numbers, its punctuation and the words that may vary."""
    return tuple(word for word in re.findall(r"[^\W\d]+", message) if not _VARYING_WORD.fullmatch(word))


_SAFE_WORDS = frozenset(map(_words, _EXAMPLES))


def is_safe_message(message: str) -> bool:
    """Whether a message says only which shapes or types did not fit, or which module is missing."""
    return _words(message) in _SAFE_WORDS or bool(_MISSING_MODULE.fullmatch(message))
