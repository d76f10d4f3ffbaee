"""Generates, runs and frees functions. The permanent function caller_N calls generated_N.

Prints the function count, and the count of distinct code object addresses.
"""

import gc
import sys

COUNT = int(sys.argv[1])
callers = {}
for number in range(COUNT):
    exec(f"def caller_{number:05}(f): f()", callers)

gc.freeze()
addresses = set()
for number in range(COUNT):
    source = f"def generated_{number:05}():" + "\n" * (1 + number % 5) + " sum(range(50000))"
    scope = {}
    exec(compile(source, f"generated_{number:05}.py", "exec"), scope)
    generated = scope.pop(f"generated_{number:05}")
    addresses.add(id(generated.__code__))
    callers[f"caller_{number:05}"](generated)
    del generated
    gc.collect()  # without which a free-threaded build frees no code
print(COUNT, len(addresses))
