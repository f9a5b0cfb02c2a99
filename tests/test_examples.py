import collections
import itertools
import pathlib

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parent.parent


def run_example(name):
    path = ROOT / "examples" / f"{name}.py"
    namespace = {"__file__": str(path), "__name__": name}
    exec(path.read_text(), namespace)
    return namespace


@pytest.mark.slow
def test_kent_example_recovers_eccentricity():
    eccentricity = run_example("kent_sphere")["eccentricity"]
    assert abs(eccentricity.value - 0.6) < 4 * eccentricity.stderr < 0.2


@pytest.mark.slow
def test_network_example_reduces_held_out_loss():
    namespace = run_example("network_head")
    assert namespace["network_loss"] < namespace["marginal_loss"] - 0.2


@pytest.mark.slow
def test_variational_example_approaches_log_evidence():
    namespace = run_example("variational")
    assert 0 < namespace["log_evidence"] + namespace["loss"] < 1e-3


@pytest.mark.slow
def test_gene_example_controls_false_discovery_rate():
    namespace = run_example("gene_counts")
    counts, group, is_differential = namespace["simulate_counts"](4000, 10)
    counts[0], counts[1], is_differential[:2] = 0, 50 * group, (False, True)
    adjusted = namespace["compute_differential_expression"](counts, group)[2]
    is_discovered = adjusted <= 0.1
    assert np.isnan(adjusted[0])
    assert is_discovered[1]
    assert (
        0.04 < np.mean(~is_differential[is_discovered]) < 0.16 < 0.4 < np.mean(is_discovered[is_differential])
    )


@pytest.mark.slow
def test_inverse_ising_example_recovers_couplings():
    errors = run_example("inverse_ising")["errors"]
    assert max(errors.values()) < 1.2 * errors["exact"] < 0.04


@pytest.mark.slow
def test_crf_example_recovers_transitions_and_beats_independent_labels():
    namespace = run_example("chain_crf")
    assert namespace["crf_accuracy"] > namespace["independent_accuracy"] + 0.05
    # The scores are identified up to a term for each row and for each column.
    errors = np.asarray(namespace["weights"]["transitions"]) - np.log(namespace["TRANSITION"])
    assert np.abs(errors - errors.mean(axis=0) - errors.mean(axis=1)[:, None] + errors.mean()).max() < 0.3


@pytest.mark.slow
def test_english_example_matches_bigram_counts():
    text = "the cat sat on the mat; then the rat ate the hat, and that was that. " * 40
    namespace = run_example("english_entropy")
    letters = namespace["encode_letters"](text)
    bigram_counts = collections.Counter(itertools.pairwise(letters[:1501].tolist()))
    unigram_counts = collections.Counter(letters[:1500].tolist())
    expected = (
        -sum(count * np.log2(count / unigram_counts[pair[0]]) for pair, count in bigram_counts.items()) / 1500
    )
    assert namespace["compute_entropy"](letters[:1501], 2) == pytest.approx(expected, abs=1e-7)


@pytest.mark.slow
def test_random_graph_example_matches_observed_statistics():
    namespace = run_example("random_graph")
    counts = np.asarray(namespace["graphs"].statistics(namespace["draws"].x))
    assert np.all(np.abs(counts.mean(axis=0) - [20, 3]) < 5 * counts.std(axis=0) / len(counts) ** 0.5)


@pytest.mark.slow
def test_pursuit_examples_recover_structure():
    assert run_example("pursuit_faithful")["mode_count"] == 2
    namespace = run_example("pursuit_ising")
    assert set(namespace["pursuit"].selected) == set(np.flatnonzero(namespace["truth"].eta))


@pytest.mark.slow
def test_occam_example_selects_true_degree():
    assert np.argmax(run_example("occam_factor")["evidences"]) == 1


@pytest.mark.slow
def test_classifier_example_approaches_bayes_error():
    errors = run_example("generative_classifier")["errors"]
    assert errors[20][0] < errors[20][1]
    assert max(errors[2000]) < 0.17


@pytest.mark.slow
def test_quickstart_prints_expected_results(capsys):
    run_example("quickstart")
    output = capsys.readouterr().out
    assert "log likelihood = -1040.4347" in output
    assert "10,000 fits: 10,000 OK" in output


@pytest.mark.slow
def test_neighbours_example_recovers_parameters():
    namespace = run_example("neighbours")
    result, draws = namespace["result"], namespace["draws"]
    assert np.all(np.abs(draws.mean(axis=0) - result.eta) < 0.4 * result.stderr)
    assert np.allclose(namespace["rating_model"].body.weight[:, 0], [1, 0], atol=0.08)


def test_every_example_is_run():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for path in ROOT.glob("examples/*.py"):
        assert f'run_example("{path.stem}")' in tests or f'"{path.name}"' in tests
