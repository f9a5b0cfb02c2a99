"""Which powers fit Old Faithful's waiting times? Pursuit adds them while the entropy decreases enough."""

import pathlib

import numpy as np

import expfam_jax as ef

ef.enable_x64()
waiting = np.genfromtxt(pathlib.Path(__file__).with_name("faithful.csv"), delimiter=",", names=True)[
    "waiting"
]

pursuit = ef.pursue(ef.Family(ef.features.polynomial(6, center=70, scale=10), ef.Real()), waiting)
print(pursuit, pursuit.fit, sep="\n\n")

differences = np.diff(pursuit.fit.distribution.log_prob(np.arange(40, 100)))
mode_count = np.sum((differences[:-1] > 0) & (differences[1:] < 0))
print(f"The density has {mode_count} modes, and an entropy of {-pursuit.fit.loglik / len(waiting):.4f} nats.")
