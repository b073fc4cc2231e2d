"""Hide the warnings that torchao causes when it is imported, which transformers does whenever it is installed.

They are about torchao's own use of torch, so a user can do nothing about them. Import this before any zoo.
"""

import logging

logging.getLogger("torch.utils._pytree").addFilter(
    lambda record: "Calling register_constant() on Enum subclasses is deprecated" not in record.getMessage()
)
