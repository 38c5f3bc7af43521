import threading
from functools import partial

from seriatim.workers.grammar.side_thread import SideThread


def test_its_thread_ends_with_it_though_the_last_call_referred_to_it():
    before = set(threading.enumerate())
    side = SideThread()
    assert side.run("owner", partial(id, side), 10)
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name == "masks")
    del side
    thread.join(10)
    assert not thread.is_alive()
