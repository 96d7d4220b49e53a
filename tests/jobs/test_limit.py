from tests.jobs.samples import COPY, assert_results, chw, failures, photos, results, write


def counts(summary):
    return summary.total, summary.done, summary.already_done, summary.failed


def test_the_first_inputs_are_done_and_a_later_run_does_the_rest(run, tmp_path, out):
    folder = write(tmp_path / "in", photos(9))
    assert counts(run(COPY, folder, limit=4)) == (4, 4, 0, 0)
    assert_results(results(out), chw(photos(4)))
    assert counts(run(COPY, folder, limit=4)) == (4, 0, 4, 0)
    assert counts(run(COPY, folder, limit=2)) == (2, 0, 2, 0)
    assert counts(run(COPY, folder, limit=6)) == (6, 2, 4, 0)
    assert counts(run(COPY, folder)) == (9, 3, 6, 0)
    assert counts(run(COPY, folder, limit=10**30)) == (9, 0, 9, 0)
    assert_results(results(out), chw(photos(9)))


def test_failures_beyond_the_limit_stay_listed_and_are_not_counted(run, tmp_path, out):
    folder = write(tmp_path / "in", photos(6) | {"0001.png": b"bad", "0005.png": b"bad"})
    run(COPY, folder)
    assert counts(run(COPY, folder, limit=3)) == (3, 0, 2, 1)
    assert failures(out).keys() == {"0001.png", "0005.png"}
