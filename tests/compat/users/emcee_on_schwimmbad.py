"""Samples a distribution with emcee, on schwimmbad's pool of ranks."""

import emcee
import numpy as np
from schwimmbad import MPIPool


def log_probability(point):
    return -0.5 * np.sum((point - 3) ** 2)


with MPIPool() as pool:  # the workers exit inside this
    np.random.seed(1)
    sampler = emcee.EnsembleSampler(8, 2, log_probability, pool=pool)
    sampler.run_mcmc(np.random.randn(8, 2), 100)
    print(pool.size, sampler.get_chain(flat=True).mean(axis=0).round(9))
