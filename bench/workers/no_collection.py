"""The fork server's first import. Collecting garbage would take a third of the time that torch needs to load."""

import gc

gc.disable()
