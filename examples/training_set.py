"""Builds a training set from features that arrive late, and draws how far the usual join is off.

Usage: python examples/training_set.py [PICTURE]. It needs NumPy, pandas, pyarrow and Matplotlib.

The data is made up. Each user's spend is summed daily, and each sum lands a few days later. The
label says whether the user is about to leave, which recent spend foretells.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import thence

USERS, DAYS = 2_000, 90
START = pd.Timestamp("2024-01-01")


def make_data() -> tuple[pd.DataFrame, pd.DataFrame]:
    rng = np.random.default_rng(1)
    mood = np.zeros((USERS, DAYS))
    for day in range(1, DAYS):
        mood[:, day] = 0.85 * mood[:, day - 1] + rng.normal(0, 0.5, USERS)
    users, days = np.indices(mood.shape).reshape(2, -1)
    event = START + pd.to_timedelta(days, unit="D")
    lag = pd.to_timedelta(rng.gamma(3, 36, len(days)).round(), unit="h")
    spend = (50 + 15 * mood.ravel()).round(2)
    features = pd.DataFrame({"user": users, "day": event, "landed": event + lag, "spend": spend})

    asked = rng.choice(np.flatnonzero(days > 30), 10_000, replace=False)
    leaves = mood.ravel()[asked] + rng.normal(0, 0.4, len(asked)) < 0
    at = event[asked] + pd.Timedelta(hours=12)
    return pd.DataFrame({"user": users[asked], "ts": at, "leaves": leaves}), features


def leak_free(labels: pd.DataFrame, features: pd.DataFrame) -> pd.DataFrame:
    """Each label with the newest day that had landed by then."""
    return thence.join(labels, features, by="user", at="ts", known="landed", event="day")


def usual(labels: pd.DataFrame, features: pd.DataFrame) -> pd.DataFrame:
    """Each label with the newest day, whether or not it had landed."""
    labels, features = labels.sort_values("ts"), features.sort_values("day")
    joined = pd.merge_asof(labels, features, by="user", left_on="ts", right_on="day")
    return joined.set_axis(labels.index).sort_index()


def accuracy(rows: pd.DataFrame) -> float:
    """Of the rule that whoever spends less than the median is about to leave."""
    return float(((rows["spend"] < rows["spend"].median()) == rows["leaves"]).mean())


def draw(right: pd.DataFrame, wrong: pd.DataFrame, path: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "thence"})
    figure, (errors, scores) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    errors.hist(wrong["spend"] - right["spend"], bins=50, histtype="stepfilled", color="#c8553d")
    errors.set(title="How far the usual join is off", xlabel="error in spend", ylabel="labels")
    names = ["usual join:\npromised", "point in time:\nwhat serving gets"]
    bars = scores.bar(names, [accuracy(wrong), accuracy(right)], color=["#c8553d", "#28666e"])
    scores.bar_label(bars, fmt="{:.0%}")
    scores.set(title="Accuracy of the same rule", ylim=(0, 1), yticks=[])
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    labels, features = make_data()
    right, wrong = leak_free(labels, features), usual(labels, features)
    print(f"{(wrong['landed'] > wrong['ts']).mean():.0%} of the usual join's rows had not landed")
    print(f"accuracy: {accuracy(wrong):.0%} promised, {accuracy(right):.0%} in fact")

    sources = {
        "labels": thence.Source(labels, known="ts"),
        "features": thence.Source(features, known="landed"),
    }
    for build in (leak_free, usual):
        report = thence.audit(build, sources, cuts=4)
        print(build.__name__, "passes" if report else f"leaks in {', '.join(report.columns)}")
    draw(right, wrong, sys.argv[1] if len(sys.argv) > 1 else "training_set.png")


if __name__ == "__main__":
    main()
