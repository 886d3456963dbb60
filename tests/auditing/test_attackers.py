import numpy as np
import pytest
from support import dataset_of, splits_of

from specpriv_jax.auditing import attackers, identity
from specpriv_jax.auditing.leakage import Scorer
from specpriv_jax.auditing.subject import Subject
from specpriv_jax.settings.audit import AuditConfig

SIZES = (2000, 500, 500, 1000)
COUNT = sum(SIZES)


def subject_of(labels, people=None):
    return Subject(dataset_of(labels, people), splits_of(*SIZES), AuditConfig())


def leakage(subject, uploads, **options):
    evidence, chosen = attackers.strongest(subject, attackers.attack(subject, uploads, **options))
    return Scorer(subject).leakage(subject.labels, evidence, chosen, None)


def test_planted_leaks_are_found_even_at_a_tiny_scale():
    rng = np.random.default_rng(0)
    uploads = rng.standard_normal((COUNT, 6))
    labels = {
        "linear": uploads[:, 0] - uploads[:, 1] > 0,
        "xor": (uploads[:, 2] > 0) ^ (uploads[:, 3] > 0),
        "independent": rng.random(COUNT) < 0.5,
        "constant": np.zeros(COUNT),
        "rare": np.arange(COUNT) % 200 == 0,
    }
    found = leakage(subject_of(labels), np.float32(1e-6 * uploads))
    assert found["linear"]["auc"] > 0.99
    assert found["xor"]["auc"] > 0.98
    assert found["xor"]["balanced_accuracy"] > 0.95
    assert not found["xor"]["attacker"].startswith("linear")
    assert found["independent"]["auc"] == pytest.approx(0.5, abs=0.06)
    for name in ("constant", "rare"):
        assert found[name]["status"] == "not_measurable"
        assert "auc" not in found[name]


def test_a_leak_only_on_unseen_images_is_found():
    secret = np.random.default_rng(0).random(COUNT) < 0.5
    uploads = np.float32(secret * (np.arange(COUNT) >= SIZES[0]))[:, None]
    found = leakage(subject_of({"secret": secret}), uploads)["secret"]
    assert (found["auc"], found["attacker"]) == (1, "table_unseen")


def test_intervals_cover_chance_95_times_in_100_for_independent_uploads():
    """A person's five photos share their labels and upload, so intervals over images would be
    less than half as wide and cover far less."""
    rng, people = np.random.default_rng(0), np.arange(COUNT) // 5
    labels = {f"label {n}": (rng.random(COUNT) < 0.4)[people] for n in range(300)}
    uploads = np.float32(rng.integers(0, 12, COUNT)[people, None])
    found = leakage(subject_of(labels, people), uploads).values()
    assert (
        0.91 <= np.mean([leak["auc_ci"][0] <= 0.5 <= leak["auc_ci"][1] for leak in found]) <= 0.98
    )


def test_excess_intervals_are_paired():
    rng = np.random.default_rng(0)
    secret = rng.random(COUNT) < 0.5
    scorer, evidence = Scorer(subject_of({"a": secret})), rng.normal(secret)[:, None]
    found = scorer.leakage(["a"], evidence, {"a": "any"}, {"a": scorer.aucs("a", evidence)})["a"]
    assert found["excess_auc_ci"] == [0, 0]
    assert found["auc_ci"][1] - found["auc_ci"][0] > 0.03


def test_pooling_uploads_of_one_person_leaks_more():
    rng, people = np.random.default_rng(0), np.arange(COUNT) // 5
    secret = people % 2
    scorer = Scorer(subject_of({"a": secret}, people))
    pooled = scorer.pooled_auc("a", rng.normal(secret)[:, None], 5)
    assert pooled["single_auc"] == pytest.approx(0.760, abs=0.04)  # Phi(1 / sqrt(2))
    assert pooled["auc"] == pytest.approx(0.943, abs=0.04)  # Phi(sqrt(5 / 2))


def test_reidentification():
    rng, people = np.random.default_rng(0), np.arange(COUNT) // 5
    subject = subject_of({"a": people % 2}, people)
    faces = rng.standard_normal((COUNT, 4))[people] + rng.normal(0, 0.01, (COUNT, 4))
    with_nuisance = np.hstack([faces, rng.standard_normal((COUNT, 4))])
    assert identity.reidentify(subject, with_nuisance)["rank1"] > 0.95
    blank = identity.reidentify(subject, np.zeros((COUNT, 1)))
    assert blank["rank1"] == pytest.approx(blank["rank1_chance"]) == 1 / 200
    assert blank["same_person_auc"] == 0.5
    assert identity.reidentify(subject_of({"a": people % 2}), faces) is None
