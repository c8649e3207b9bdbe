from warmkv.deployments.routing.ingress_scaling import CpuMeter, desired_ingresses


def desired(cores, target=None):
    return desired_ingresses(cores, target=len(cores) if target is None else target)


def test_an_ingress_is_added_before_any_is_full_and_they_at_most_double():
    assert (desired([0.55] * 3), desired([0.65] * 3)) == (3, 4)
    assert desired([4.0] * 2) == desired([4.0] * 2, target=4) == 4


def test_the_load_that_added_an_ingress_does_not_take_it_away():
    assert desired([0.61]) == desired([0.3, 0.3]) == 2
    assert desired([0.15, 0.15]) == 1


def test_they_leave_one_by_one_and_not_while_one_has_yet_to_report():
    assert desired([0.0] * 8) == 7
    assert desired([0.0] * 7, target=8) == 8
    assert (desired([0.0]), desired([], target=1)) == (1, 1)


def test_the_cpu_time_of_starting_is_no_load():
    meter = CpuMeter()
    assert [meter.read(*it) for it in [(100, 9), (102, 10), (102, 10), (103, 10)]] == [0, 0.5, 0, 0]
