"""A compact Mixture-of-Experts trainer. It writes runs; `moescope.analysis` reads them."""

import os

# By default OpenMP's threads spin while they wait for each other. On a busy machine they then take the cores from the
# thread that they wait for, and a CPU step can be 100 times slower. It is read once, when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
