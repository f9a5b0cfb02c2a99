"""Two linear classifiers: model each class and use Bayes' rule, or regress the label on x.

The first assumes more, so it needs fewer examples if its assumptions hold (Ng and Jordan, 2002).
"""

import numpy as np

import expfam_jax as ef

ef.enable_x64()
rng = np.random.default_rng(0)


def simulate_data(row_count):
    y = np.arange(row_count) % 2
    return rng.normal(size=(row_count, 8)) + y[:, None] / 2**0.5, y


test_x, test_y = simulate_data(20_000)
errors = {}
print("examples  naive Bayes  logistic   (error rates; the best possible is 0.159)")
for row_count in 20, 100, 2000:
    error_rates = []
    for _ in range(20):
        x, y = simulate_data(row_count)
        bayes = ef.fit_classifier(ef.named.MultivariateNormal(8, "diagonal"), x, y, shared="variance")
        logistic = ef.glm(ef.named.Bernoulli(), x, y, throw=False)  # few examples are often separable
        error_rates.append(
            np.mean([bayes.predict(test_x) != test_y, (logistic.predict(test_x) > 0.5) != test_y], axis=1)
        )
    errors[row_count] = np.mean(error_rates, axis=0)
    print(f"{row_count:8}{errors[row_count][0]:13.3f}{errors[row_count][1]:10.3f}")
