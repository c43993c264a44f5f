from benchmarks import checkpoint


def test_a_round_measures_each_operation_and_cleans_up(ranks, tmp_path):
    def run():
        engine = checkpoint.trained_engine(width=16, bf16=True)
        results = checkpoint.one_round(engine, tmp_path / "round")
        engine.destroy()
        return results

    results = ranks(2).run(run)[0]
    assert {"raw write and fsync", "save", "load", "export"} < results.keys()
    assert all(seconds > 0 for seconds, _ in results.values())
    assert not list(tmp_path.iterdir())
