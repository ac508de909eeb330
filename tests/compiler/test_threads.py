"""`for_each` shares work among Python threads."""

import threading
from contextvars import ContextVar

import pytest

from tradesim.compiler import threads


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(threads, "_thread_count", lambda: 3)


def test_answers_come_in_order_and_every_thread_sees_the_callers_context():
    offset = ContextVar("offset")
    offset.set(100)
    assert threads.for_each(lambda item: item + offset.get(), range(50)) == list(range(100, 150))


def test_the_caller_takes_the_first_item_while_other_threads_take_the_rest():
    all_running = threading.Barrier(3, timeout=10)

    def thread_of(_):
        all_running.wait()
        return threading.get_ident()

    first, *others = threads.for_each(thread_of, range(3))
    assert first == threading.get_ident()
    assert len({first, *others}) == 3


@pytest.mark.parametrize("failing", [0, 1, 9])
def test_an_error_reaches_the_caller_and_leaves_no_thread(failing):
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        threads.for_each(lambda item: 1 / (item - failing), range(10))
    assert threading.active_count() == before


def test_other_threads_keep_to_the_callers_number_of_threads(monkeypatch):
    caller = threading.get_ident()
    monkeypatch.setattr(threads, "_thread_count", lambda: 2 if threading.get_ident() == caller else 64)
    both_running = threading.Barrier(2, timeout=10)

    def available(_):
        both_running.wait()
        return threads.available()

    assert threads.for_each(available, range(2)) == [2, 2]
