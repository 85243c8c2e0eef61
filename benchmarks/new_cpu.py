"""How the model does in our own search space on a kind of CPU that it has not seen, and after `calibrate --learn`.

    new_cpu.py tuning_logs/corpora/cpu-zen5-test --learn tuning_logs/corpora/cpu/zen5-{tiles-c,stock-a}

The model is trained on the corpus without the test set's device, which takes minutes, unless --model names one.
It learns from the start of two logs, of our space and of stock's, as if it had just measured them for --seconds.
"""

import argparse

import numpy as np
import orjson
import pandas as pd

import costmodel
import tuning_logs
from costmodel.evaluation import rankable, score_table
from costmodel.pretrained.rebuild import trained
from costmodel.seconds import estimating
from tircost.tuning.learning import CANDIDATES, STOCK_SHARE, best_adaptation
from tuning_logs.store.log import GROUP

_RECORDS_A_SECOND = 10 / 3


def ranking(records: pd.DataFrame, scores: np.ndarray) -> dict[str, float]:
    return rankable(score_table(records, scores))[["top1", "top5", "spearman"]].mean().to_dict()


def figures(ranker: costmodel.Ranker, records: pd.DataFrame, features: pd.DataFrame) -> dict[str, float]:
    (target,) = records.target.unique()
    estimates = estimating.from_features(ranker._time_model, features, len(records), target).table.seconds
    errors = np.exp(np.abs(np.log(estimates.to_numpy() / records.seconds.to_numpy())))[~records.cut_short]
    in_seconds = {"median error": np.median(errors), "90th": np.quantile(errors, 0.9)}
    return ranking(records, ranker.predict_frame(features, len(records))) | in_seconds


def noise(log: tuning_logs.Log, records: pd.DataFrame) -> dict[str, float]:
    """How the first timing predicts the second, in a test set that was timed twice."""
    times = pd.Series([orjson.loads(text)[1][1] for text in log.texts(records)], records.index)
    first, second = times.str[0], times.str[1].fillna(times.str[0])
    errors = np.exp(np.abs(np.log(first / second)))
    in_seconds = {"median error": errors.median(), "90th": errors.quantile(0.9)}
    return ranking(records.assign(seconds=second), -np.log(first.to_numpy())) | in_seconds


def measured_in(seconds: float, ours: str, stocks: str) -> tuning_logs.Log:
    log, count = tuning_logs.read(ours, stocks), _RECORDS_A_SECOND * seconds
    is_stock = log.records.source.isin(tuning_logs.read(stocks).records.source)
    random = log.records[is_stock].groupby(GROUP).head(CANDIDATES)
    parts = log.records[~is_stock][: round(count * (1 - STOCK_SHARE))], random[: round(count * STOCK_SHARE)]
    return log.subset(pd.concat(parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test")
    parser.add_argument("--learn", nargs=2, metavar=("OURS", "STOCKS"))
    parser.add_argument("--seconds", type=int, nargs="+", default=[600])
    parser.add_argument("--model")
    options = parser.parse_args()

    test = tuning_logs.read(options.test)
    records = test.records[~test.records.failed]
    features = costmodel.featurize_log(test, records)
    if options.model:
        unseen = costmodel.Ranker.load(options.model)
    else:
        corpus = tuning_logs.corpus("cpu")
        unseen = trained(corpus.subset(~corpus.records.device.isin(records.device)), show_progress=True)

    is_first = records.groupby(GROUP).cumcount() == 0  # `collect` measures the rule's first guess first.
    rows = {
        "the rule's first guess": {"top1": ranking(records, is_first.to_numpy(float))["top1"]},
        "left out": figures(unseen, records, features),
    }
    for seconds in options.seconds if options.learn else ():
        if adaptation := best_adaptation(measured_in(seconds, *options.learn), unseen, show=False):
            print(f"{seconds} s, on their own held-out kernels: {adaptation.before}, {adaptation.after}")
            rows[f"learned for {seconds} s"] = figures(adaptation.ranker, records, features)
    shipped = costmodel.Ranker.pretrained(records.target.iloc[0], learned=False)
    rows["the model that ships"] = figures(shipped, records, features)
    rows["one timing against the other"] = noise(test, records)
    print(pd.DataFrame(rows).T.round(3).to_string(na_rep="-"))


if __name__ == "__main__":
    main()
