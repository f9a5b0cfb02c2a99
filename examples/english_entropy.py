"""Shannon's entropy of English, from maximum-entropy models of n-grams of 0 to 3 letters.

Pass the path of a text file. By default, the text is Python's own help topics.
"""

import pathlib
import re
import sys
import warnings
from pydoc_data.topics import topics

import jax
import numpy as np

import expfam_jax as ef

ef.enable_x64()
ALPHABET, LENGTH = "abcdefghijklmnopqrstuvwxyz ", 16


def encode_letters(text):
    return np.array([ALPHABET.index(letter) for letter in re.sub("[^a-z]+", " ", text.lower()).strip()])


def fit_chain(letters, n, penalty=None):
    """Fit a Markov chain to strings that overlap by `n - 1` letters, so that each n-gram occurs once."""
    strings = np.lib.stride_tricks.sliding_window_view(letters, LENGTH)[:: LENGTH - n + 1]
    chain = ef.named.MarkovChain(len(ALPHABET), LENGTH, order=n - 1)
    with warnings.catch_warnings(category=ef.FitWarning, action="ignore"):  # some n-grams never occur
        return ef.fit(chain, strings, penalty=penalty)


def compute_bits_per_letter(result, letters):
    transition = np.asarray(result.params["transition"])
    ngrams = np.lib.stride_tricks.sliding_window_view(letters, transition.ndim)
    return -np.mean(np.log2(transition[*ngrams.T]))


def compute_entropy(letters, n):
    """Return Shannon's F: the conditional entropy of a letter, given the `n - 1` letters before it."""
    fitted_length = len(letters) - (len(letters) - LENGTH) % (LENGTH - n + 1)
    return compute_bits_per_letter(fit_chain(letters, n), letters[:fitted_length])


def main():
    text = pathlib.Path(sys.argv[1]).read_text("utf-8") if sys.argv[1:] else " ".join(topics.values())
    letters = encode_letters(text)
    training, held_out = np.split(letters, [9 * len(letters) // 10])
    print(f"{len(letters):,} letters\n  n   entropy  held out\n  0{np.log2(27):10.4f}{np.log2(27):10.4f}")
    for n in 1, 2, 3:
        # A weak ridge penalty gives a positive probability to n-grams that the training text lacks.
        smoothed = fit_chain(training, n, ef.ElasticNet(1 / len(training), l1_ratio=0))
        distribution = ef.named.MarkovChain(len(ALPHABET), 70, order=n - 1)(smoothed.eta)
        generated_text = "".join(
            ALPHABET[int(letter)] for letter in np.asarray(distribution.sample(jax.random.key(n)))
        )
        entropy_bits, held_out_bits = compute_entropy(letters, n), compute_bits_per_letter(smoothed, held_out)
        print(f"{n:3}{entropy_bits:10.4f}{held_out_bits:10.4f}  {generated_text}")


if __name__ == "__main__":
    main()
