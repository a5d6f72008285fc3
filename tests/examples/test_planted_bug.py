from examples import planted_bug


def test_the_planted_bug_is_found_and_the_layer_after_it_is_cleared():
    report = planted_bug.main()
    assert [(one.op, one.file) for one in report.guilty] == [("swish", planted_bug.__file__)]
    assert [row.name for row in report.rows if row.status == "ok"] == ["head.weight", "head.bias"]


def test_without_the_bug_the_check_passes():
    assert planted_bug.main(planted=False).passed
