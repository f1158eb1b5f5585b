"""An on-line spam filter on 2^18 hashed words, beside Vowpal Wabbit at its defaults.

Every message is predicted before it is learnt. A batch is predicted whole and then learnt whole, so a larger
batch is faster but predicts from an older model. Vowpal Wabbit takes one message at a time.

    CVX_SA_DATA=<folder> python examples/spam_filter.py
"""

import json
import lzma
import os
import time
from importlib.util import find_spec
from pathlib import Path

import cvxpy as cp
import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

import cvx_sa

WORDS = 2**18
PENALTY = 1e-6
WHERE = """Set CVX_SA_DATA to a folder that holds these two files.

spam/sms_spam.tsv
    The SMS Spam Collection of Almeida, Gómez Hidalgo and Yamakami: data set 228 of the UCI Machine Learning
    Repository. It is the file SMSSpamCollection, renamed.
spam/spamassassin.jsonl.xz
    The public mail corpus of Justin Mason and the Apache SpamAssassin project, published at
    https://spamassassin.apache.org/old/publiccorpus/. Pack it as xz-compressed lines of JSON, one a
    message: {"spam": 0 or 1, "text": "the raw message"}."""


def read_corpora(folder):
    """Each corpus as pairs of a text and whether it is spam."""
    with lzma.open(folder / "spamassassin.jsonl.xz", "rt") as lines:
        mail = [(message["text"], message["spam"]) for message in map(json.loads, lines)]
    with open(folder / "sms_spam.tsv", encoding="utf-8") as lines:
        sms = [(text, label == "spam") for label, text in (line.split("\t", 1) for line in lines)]
    return {"SpamAssassin": mail, "SMS": sms}


def features(corpus, messages):
    """Shuffled messages as binary word features of unit norm, and labels of ±1."""
    order = np.random.default_rng(0).permutation(len(corpus))[:messages]
    texts, spam = zip(*(corpus[i] for i in order), strict=True)
    hasher = HashingVectorizer(n_features=WORDS, binary=True, alternate_sign=False)
    return hasher.transform(texts), np.where(spam, 1.0, -1.0)


def split(words, labels, size):
    """A growing batch has a quarter as many messages as came before it."""
    start = 0
    while start < len(labels):
        stop = start + (1 + start // 4 if size == "growing" else size)
        yield words[start:stop], labels[start:stop]
        start = stop


def with_cvx_sa(words, labels, batch_size):
    """The scores, the seconds they took with the learning, and the number of nonzero weights."""
    batches = list(split(words, labels, batch_size))
    X, y = cvx_sa.Stream(example=batches[0]).fields
    w, b = cp.Variable(WORDS), cp.Variable()
    score = X @ w + b
    loss = cvx_sa.expectation(cp.logistic(-cp.multiply(y, score)))
    learner = cvx_sa.Online(cp.Problem(cp.Minimize(loss + PENALTY * cp.norm1(w))))

    scores, started = [], time.perf_counter()
    for batch in batches:
        scores.append(learner.evaluate(score, *batch))
        learner.update(*batch)
    seconds = time.perf_counter() - started
    learner.solution()
    return np.concatenate(scores), seconds, np.count_nonzero(w.value)


def with_vowpal_wabbit(words, labels):
    """The same. The time includes parsing each message's line, but not writing it."""
    import vowpalwabbit

    lines = [
        f"{label:.0f} | "
        + " ".join(f"{j}:{value:.6g}" for j, value in zip(row.indices, row.data, strict=True))
        for row, label in zip(words, labels, strict=True)
    ]
    model = vowpalwabbit.Workspace("--loss_function logistic --quiet")
    scores, started = [], time.perf_counter()
    for line in lines:
        example = model.parse(line)
        model.learn(example)  # this leaves the prediction from before the update
        scores.append(example.get_simplelabel_prediction())
        model.finish_example(example)
    seconds = time.perf_counter() - started
    return np.array(scores), seconds, sum(model.get_weight(int(j)) != 0 for j in np.unique(words.indices))


def main(messages=None, batch_sizes=(1, 16, 128, "growing"), peer=True):
    """Returns the log loss of each corpus and learner."""
    folder = Path(os.environ.get("CVX_SA_DATA", "")) / "spam"
    if not folder.is_dir():
        print(WHERE)
        return {}
    losses = {}
    print("| Corpus | Learner | Batch | Log loss | Messages a second | Nonzero weights |")
    print("|---|---|--:|--:|--:|--:|")
    for name, corpus in read_corpora(folder).items():
        words, labels = features(corpus, messages)
        with_cvx_sa(words[:2], labels[:2], 1)  # Numba compiles or loads its kernels here, off the clock
        runs = {("cvx_sa", size): with_cvx_sa(words, labels, size) for size in batch_sizes}
        if peer:
            runs["Vowpal Wabbit", 1] = with_vowpal_wabbit(words, labels)
        for (learner, size), (scores, seconds, nonzeros) in runs.items():
            losses[name, learner, size] = loss = np.logaddexp(0, -labels * scores).mean()
            print(
                f"| {name} | {learner} | {size} | {loss:.4f} | {len(labels) / seconds:,.0f} | {nonzeros:,} |"
            )
    return losses


if __name__ == "__main__":
    installed = find_spec("vowpalwabbit") is not None
    if main(peer=installed) and not installed:
        print("\nInstall vowpalwabbit to see it beside these.")
